-- The short path of pin.lua, for the poll that finds nothing newer. payload/lua/lib/short_write.lua says what a short
-- path is.

local Short = require('weights.short_read')

local newest, earlier = unpack(redis.call('HMGET', Short.OBJECT .. 'state', 'serial', 'earlier'))
if args.label == '' and newest and tonumber(newest) <= args.after and tonumber(newest) > tonumber(earlier or 0)
  and Short.is_common() then return {'none', 0} end
