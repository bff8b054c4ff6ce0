-- Describes a run. Its epoch is nil if there is no such run.

local Seats = require('run.seats')

local stored = call('HMGET', RUN, 'epoch', 'format')
return {'ok', stored[1], stored[2], call('SUNION', Seats.CATALOG, unpack(Seats.EARLIER_CATALOGS))}
