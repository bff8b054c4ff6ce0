-- The short path of unpin.lua: the caller has read the newest version, which is not waiting to be freed.

local Short = require('weights.short_read')
local call, OBJECT, serial = redis.call, Short.OBJECT, Short.newest

if args.has == '' or args.on_host ~= '' or not Short.is_common() then return end
if call('HGET', OBJECT .. 'reads', Short.READ) ~= serial then return end
call('HDEL', OBJECT .. 'reads', Short.READ)
if call('HINCRBY', OBJECT .. 'pins', serial, '-1') <= 0 then call('HDEL', OBJECT .. 'pins', serial) end
call('HSET', Short.PREFIX .. 'seat:' .. ARGV[2], 'version', args.has, 'ordinal', args.ordinal)
call('HINCRBY', Short.PREFIX .. 'member:' .. string.sub(ARGV[2], 1, 20) .. ':lanes', 'calls', '1')
return {'ok', 0}
