-- <the run's epoch, or nothing if there is no such run> <its format> <its objects>

local stored = call('HMGET', RUN, 'epoch', 'format')
return {stored[1], stored[2], call('SMEMBERS', PREFIX .. 'objects')}
