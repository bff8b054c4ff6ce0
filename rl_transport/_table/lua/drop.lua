-- Frees the groups of the rows after REST, counted as `outcome`. A repeat finds them freed.

local dropped = {}
for _, id in ipairs(rest()) do
  if not dropped[group_of(id)] then drop_group(group_of(id), outcome) end
  dropped[group_of(id)] = true
end
return {'ok'}
