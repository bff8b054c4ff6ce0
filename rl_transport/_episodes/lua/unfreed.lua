-- Lists the first `size` numbers from `start` on that are not freed, as ranges. With `stored`, lists
-- instead every number that has something stored. Reads only.
-- ok <round> <first and last of each range, or the numbers>

if stored == 1 then return {'ok', state.round, call('HKEYS', INDEX)} end
local ranges, number = {}, start
while size > 0 do
  number = (freed_until(number) or number - 1) + 1
  freed_until(number)
  local length = math.min(size, range_first - number)
  ranges[#ranges + 1] = int(number)
  ranges[#ranges + 1] = int(number + length - 1)
  number, size = number + length, size - length
end
return {'ok', state.round, ranges}
