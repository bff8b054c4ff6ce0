-- Removes a group, then goes through one page of the marks and frees what waited for it alone.
-- A repeat goes through the same page. ok <cursor of the next page, or 0>

if cursor == '0' and state['waiting ' .. group] then
  forget_leases(group)
  call('XGROUP', 'DESTROY', STREAM, group)
  local others = {}
  for _, each in ipairs(stock.groups()) do
    if each ~= group then others[#others + 1] = each end
  end
  set_groups(others)
  for _, field in ipairs({'waiting ', 'pulled ', 'leased '}) do remember(field .. group, nil) end
  if state.trainer == group then remember('trainer', nil) end
  for _, letter in ipairs(call('ZRANGE', DEAD_LETTERS, 0, -1)) do
    if string.match(letter, ' (.*)$') == group then call('ZREM', DEAD_LETTERS, letter) end
  end
end
local page = call('HSCAN', MARKS, cursor, 'COUNT', 1000)
for i = 1, #page[2], 2 do
  if call('HEXISTS', MARKS, page[2][i]) == 1 then reclassify(page[2][i], marks_of(page[2][i])) end
end
return {'ok', page[1]}
