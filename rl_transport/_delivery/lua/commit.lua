-- Frees, for a named team, the items after REST, wherever they are now; with `dry`, changes nothing.
-- A repeat finds them freed.
-- ok <items that the team had committed before> <how many of these were settled already> <teams>

local group, listed = string.match(team, ':(.*)$'), rest()
local before, ids = recall('committed ' .. team), unsettled(group, listed)
if dry == 0 then
  in_pieces('ZREM', uncommitted(team), listed)
  stock.close(group, ids, false)
  mark(group, ids, 'consumed')
  remember('committed ' .. team, before + #ids)
end
return {'ok', before, #listed - #ids, call('SMEMBERS', OBJECT .. 'named_teams')}
