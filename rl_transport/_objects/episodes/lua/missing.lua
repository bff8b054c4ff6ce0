-- Lists the numbers in rest() that a fetch still lacks. `partial` has a few of them that are stored in part, each with
-- the agents that it has. With `give_up`, the fetch no longer waits for these numbers, so they no longer let their
-- workers store past the budget.

local Demand = require('episodes.demand')
local Parts = require('episodes.parts')

local missing, partial = Demand.lacking(rest()), {}
for _, number in ipairs(missing) do
  if args.give_up == 1 then call('ZADD', Demand.AWAITED, 'XX', Demand.GIVEN_UP, number) end
  local parts = #partial < 5 and Parts.stored_parts(number) or {}
  if #parts > 0 then
    local entry = {number}
    for i, part in ipairs(parts) do entry[i + 1] = part.agent end
    partial[#partial + 1] = entry
  end
end
return {'ok', missing, partial}
