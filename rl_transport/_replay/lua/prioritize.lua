-- Sets priorities, given as "key priority" pairs, of the items that are still stored.
-- <how many those were>

local found, highest, keys, priorities = 0, nil, {}, {}
for key, priority in string.gmatch(pairs_text, '(%d+) (%S+)') do
  keys[#keys + 1], priorities[#keys + 1] = key, priority
end
facts.read_ahead(keys)
for i, key in ipairs(keys) do
  local item, priority = item_at(key), priorities[i]
  if item then
    set_priority(item, priority)
    save(item)
    found, highest = found + 1, math.max(highest or 0, tonumber(priority))
  end
end
note_priority(highest)
return {found}
