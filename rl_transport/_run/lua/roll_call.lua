-- Reads one page of the run's members, each as its id and its fields. The last page also has the members that have
-- ended, and the scopes of the objects. Only so many ended members are kept, and it says
-- whether any have been forgotten.

local Presence = require('run.presence')
local Seats = require('run.seats')

local page, ids, members = call('ZSCAN', Presence.ALIVE, args.cursor, 'COUNT', PAGE / 2), {}, {}
local is_last = page[1] == '0'
for i = 1, #page[2], 2 do ids[#ids + 1] = page[2][i] end
for _, id in ipairs(is_last and call('LRANGE', PREFIX .. 'ended', 0, -1) or {}) do ids[#ids + 1] = id end
for i, id in ipairs(ids) do members[i] = {id, call('HGETALL', PREFIX .. 'member:' .. id)} end
local scopes = is_last and call('SUNION', Seats.CATALOG, unpack(Seats.EARLIER_CATALOGS)) or {}
return {'ok', int(now()), page[1], scopes, members, call('HEXISTS', RUN, 'forgotten')}
