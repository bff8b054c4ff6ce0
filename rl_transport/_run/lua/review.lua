-- Lets an object catch up with seats that have ended. Other scripts refuse to run until it has.

allow_over_maxmemory()
if call('EXISTS', RUN) == 1 then review() end
return {'ok'}
