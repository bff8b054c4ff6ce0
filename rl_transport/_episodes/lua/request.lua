-- Records numbers as wanted and announces them. With `again`, any worker may play them, whoever
-- has claimed them. Stored and freed numbers are passed over. A repeat changes nothing.

local numbers = lacking(rest())
if again == 1 then
  in_pieces('HDEL', FAILURES, numbers)
  for _, number in ipairs(numbers) do offer(number, ANYONE) end
else
  want(numbers)
end
return {'ok'}
