-- Stores one page of the input of a lane's next call, which starts at `offset`. A repeat changes
-- nothing, and neither does a page that arrives after its call has run or been given up.

local Gate = require('run.gate')
local Jobs = require('run.jobs')
local Presence = require('run.presence')

if not Presence.is_alive(MEMBER) then return {'fenced'} end
local last = call('HGET', PREFIX .. 'member:' .. MEMBER .. ':lanes', args.lane) or '0'
local key = Jobs.input_key(args.lane, args.serial)
if tonumber(string.match(last, '^%d+')) < tonumber(args.serial) and call('LLEN', key) == args.offset then
  if args.grows == 0 then Gate.allow_over_maxmemory() end
  in_pieces('RPUSH', key, rest())
  call('SADD', Jobs.INPUTS, key)
end
return {'ok'}
