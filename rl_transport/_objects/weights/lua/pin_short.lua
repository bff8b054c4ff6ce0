-- The short path of pin.lua, for the poll that finds nothing newer. payload/lua/lib/short_write.lua says what a short
-- path is.

local Short = require('weights.short_read')

local newest = redis.call('HGET', Short.OBJECT .. 'state', 'serial')
if args.label == '' and newest and tonumber(newest) <= args.after and Short.is_common() then return {'none', 0} end
