-- Which numbers have been freed.

local M = ...

M.FREED = OBJECT .. 'freed' -- ranges: padded first number -> last number, as the score

-- The last number of the freed range that holds a number, or false. The latest lookup is kept, since callers usually
-- ask about consecutive numbers. It also tells unfreed.lua where the next freed range starts.
M.looked_from, M.range_first, M.range_last = math.huge, 0, 0
function M.freed_until(number)
  if number < M.looked_from or number > M.range_last then
    local range = call('ZRANGEBYSCORE', M.FREED, int(number), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    M.looked_from = number
    M.range_first, M.range_last = tonumber(range[1] or '') or math.huge, tonumber(range[2] or '') or math.huge
  end
  return number >= M.range_first and M.range_last
end

-- Whether any of some evenly spaced numbers is freed.
function M.has_freed(first, last, stride)
  for number = first, last, stride do
    if M.freed_until(number) then return true end
    if M.range_first > last then break end
  end
  return false
end

function M.mark_freed(first, last)
  local after, joined = int(first - 1), {}
  repeat -- a new range usually touches at most two others
    local ranges, is_beyond = call('ZRANGEBYSCORE', M.FREED, after, '+inf', 'WITHSCORES', 'LIMIT', 0, 3), false
    for i = 1, #ranges, 2 do
      is_beyond = tonumber(ranges[i]) > last + 1
      if is_beyond then break end
      joined[#joined + 1], after = ranges[i], '(' .. ranges[i + 1]
      first, last = math.min(first, tonumber(ranges[i])), math.max(last, tonumber(ranges[i + 1]))
    end
  until is_beyond or #ranges < 6
  if joined[1] == pad(first) then table.remove(joined, 1) end
  in_pieces('ZREM', M.FREED, joined)
  call('ZADD', M.FREED, int(last), pad(first))
  M.looked_from = math.huge
end

-- Takes back a part of one freed range.
function M.unmark_freed(first, last)
  if not M.freed_until(first) then return end
  call('ZREM', M.FREED, pad(M.range_first))
  if M.range_first < first then call('ZADD', M.FREED, int(first - 1), pad(M.range_first)) end
  if M.range_last > last then call('ZADD', M.FREED, int(M.range_last), pad(last + 1)) end
  M.looked_from = math.huge
end

-- The numbers are ascending and distinct.
function M.mark_all_freed(numbers)
  local first = 1
  while first <= #numbers do
    local last = numbers[#numbers] - numbers[first] == #numbers - first and #numbers or first
    while numbers[last + 1] and numbers[last + 1] - numbers[last] == 1 do last = last + 1 end
    M.mark_freed(tonumber(numbers[first]), tonumber(numbers[last]))
    first = last + 1
  end
end
