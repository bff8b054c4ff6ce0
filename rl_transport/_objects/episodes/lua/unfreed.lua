-- Lists the first `size` numbers from `start` on that are not freed, as at most one page of ranges. `bounds` has the
-- first and the last number of each range. Reads only.

local Current = require('episodes.current')
local Ranges = require('delivery.ranges')

local ranges, number = {}, args.start
while args.size > 0 and #ranges < 2 * PAGE do
  number = (Ranges.freed_until(number) or number - 1) + 1
  Ranges.freed_until(number)
  local length = math.min(args.size, Ranges.range_first - number)
  ranges[#ranges + 1] = int(number)
  ranges[#ranges + 1] = int(number + length - 1)
  number, args.size = number + length, args.size - length
end
return {'ok', Current.round, ranges}
