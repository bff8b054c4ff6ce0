-- Lists the numbers that a fetch still lacks. With `give_up`, their owners may no longer store
-- other numbers past the budget on their account.
-- ok <missing numbers> <some of them that are there in part, each with the agents it has>

local missing, partial = lacking(rest()), {}
for _, number in ipairs(missing) do
  if give_up == 1 then call('ZADD', AWAITED, 'XX', GIVEN_UP, number) end
  local parts = #partial < 5 and stored_parts(number) or {}
  if #parts > 0 then
    local entry = {number}
    for i, part in ipairs(parts) do entry[i + 1] = part.agent end
    partial[#partial + 1] = entry
  end
end
return {'ok', missing, partial}
