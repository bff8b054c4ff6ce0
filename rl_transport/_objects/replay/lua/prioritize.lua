-- Sets the priorities, given as "key priority" pairs, of those items that are still stored.

local Items = require('replay.items')

local found, highest, keys, priorities = 0, nil, {}, {}
for key, priority in string.gmatch(args.pairs_text, '(%d+) (%S+)') do
  keys[#keys + 1], priorities[#keys + 1] = key, priority
end
Items.facts.read_ahead(keys)
for i, key in ipairs(keys) do
  local item, priority = Items.item_at(key), priorities[i]
  if item then
    Items.set_priority(item, priority)
    Items.save(item)
    found, highest = found + 1, math.max(highest or 0, tonumber(priority))
  end
end
Items.note_priority(highest)
return {'ok', found}
