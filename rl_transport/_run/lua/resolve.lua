-- Finds out whether a call on `object` has run although its reply never came, and makes sure that it cannot run later.
-- "void" means that it has not run, and "unknown" that the member's lanes are gone. A repeat gives the same answer.

local Gate = require('run.gate')
local Jobs = require('run.jobs')

local lanes = PREFIX .. 'member:' .. ME .. ':lanes'
local stored = call('HMGET', lanes, args.lane, 'calls')
if not stored[2] then return {'unknown'} end
local last, words = string.match(stored[1] or '0 ', '^(%d+) (.*)$')
if tonumber(last) == args.serial then return words == 'pending' and {'pending', args.object} or {'ran', words} end
Gate.allow_over_maxmemory()
if tonumber(last) < args.serial then call('HSET', lanes, args.lane, int(args.serial + 1) .. ' ') end
local input = Jobs.input_key(args.lane, int(args.serial))
if call('SREM', Jobs.INPUTS, input) == 1 then call('UNLINK', input) end
return {'void'}
