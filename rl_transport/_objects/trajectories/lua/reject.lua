-- Counts the steps of a chunk that no reader can read as dropped, unless another reader has.

local Log = require('trajectories.log')

local entry = call('XRANGE', Log.LOG, args.entry, args.entry)[1]
if not entry then return {'ok'} end
local first, steps = Log.parse_facts(entry[2][2])
if tonumber(steps) > 0 and call('ZADD', Log.HOLES, first, first .. ' ' .. int(first + steps)) == 1 then
  local stored = first + steps - math.max(tonumber(first), recall('floor'))
  count('items', -stored)
  count(args.outcome, stored)
end
return {'ok'}
