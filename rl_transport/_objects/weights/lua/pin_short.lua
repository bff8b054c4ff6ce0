-- The short path of pin.lua: there is nothing newer, or the newest version is one record and will do.

local Short = require('weights.short_read')
local call, OBJECT, serial = redis.call, Short.OBJECT, Short.newest

if args.label ~= '' or not Short.is_common() then return end
if serial + 0 <= args.after then return {'none', 0} end
local label = string.match(call('HGET', OBJECT .. 'versions', serial) or '', '^(%S+) %d+ %S+$')
if not label or label + 0 < (args.min_version or -math.huge) then return end
if call('HSETNX', OBJECT .. 'reads', Short.READ, serial) == 0 then return end
call('HINCRBY', OBJECT .. 'pins', serial, '1')
local ordinal = call('HGET', OBJECT .. 'stats', 'produced')
return {'ok', serial, label, ordinal, call('HGET', OBJECT .. 'records', serial), 0, {}, 0}
