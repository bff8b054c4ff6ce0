-- Frees, for a named team, the items after REST, wherever they are now; with `dry`, changes nothing.
-- A repeat finds them freed.
-- ok <items that the team had committed before> <how many of these were settled already> <teams>

local group, listed = string.match(team, ':(.*)$'), rest()
local before, ids, teams = recall('committed ' .. team), {}, call('SMEMBERS', OBJECT .. 'named_teams')
for _, each in ipairs(stock.groups()) do
  if each == group then ids = unsettled(group, listed) end
end
for field in pairs(state) do teams[#teams + 1] = string.match(field, '^committed (.*)$') end
if dry == 0 then in_pieces('ZREM', uncommitted(team), listed) end
if dry == 0 and #ids > 0 then
  stock.close(group, ids, false)
  mark(group, ids, 'consumed')
  remember('committed ' .. team, before + #ids)
end
return {'ok', before, #listed - #ids, teams}
