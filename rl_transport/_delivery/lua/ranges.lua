-- Which numbers have been freed.

local FREED = OBJECT .. 'freed' -- ranges: padded first number -> last number, as the score

-- The end of the freed range that holds a number, or false. One lookup serves a run of numbers.
local looked_from, range_first, range_last = math.huge, 0, 0
local function freed_until(number)
  if number < looked_from or number > range_last then
    local range = call('ZRANGEBYSCORE', FREED, int(number), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    looked_from = number
    range_first, range_last = tonumber(range[1] or '') or math.huge, tonumber(range[2] or '') or math.huge
  end
  return number >= range_first and range_last
end

local function mark_freed(first, last)
  while true do
    local range = call('ZRANGEBYSCORE', FREED, int(first - 1), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not range[1] or tonumber(range[1]) > last + 1 then break end
    call('ZREM', FREED, range[1])
    first, last = math.min(first, tonumber(range[1])), math.max(last, tonumber(range[2]))
  end
  call('ZADD', FREED, int(last), pad(first))
  looked_from = math.huge
end
