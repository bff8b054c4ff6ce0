-- Lists one page each of the numbers that a worker could play: its own, anyone's, and those that it has claimed. For
-- each of the three, rest() has the last number of the previous page, or '' at the start.

local Demand = require('episodes.demand')
local Jobs = require('run.jobs')

Demand.note_helper()
local reply = {'ok'}
for i, pool in ipairs({tonumber(args.worker), Demand.ANYONE, Demand.claimed_by(args.worker)}) do
  local first = ARGV[REST + i - 1] ~= '' and Jobs.rank_after(Demand.WANTED, int(pool), ARGV[REST + i - 1])
    or call('ZCOUNT', Demand.WANTED, '-inf', '(' .. int(pool))
  local last = math.min(first + PAGE, call('ZCOUNT', Demand.WANTED, '-inf', int(pool))) - 1
  reply[i + 1] = last >= first and call('ZRANGE', Demand.WANTED, first, last) or {}
end
return reply
