-- Sets priorities, given as "key priority" pairs, of the items that are still stored.
-- <how many those were>

local found, highest = 0, nil
for key, priority in string.gmatch(pairs_text, '(%d+) (%S+)') do
  local item = item_at(key)
  if item then
    set_priority(item, priority)
    save(item)
    found, highest = found + 1, math.max(highest or 0, tonumber(priority))
  end
end
note_priority(highest)
return {found}
