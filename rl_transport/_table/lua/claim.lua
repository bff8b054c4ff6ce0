-- Leases the rows after REST to the caller, all or none. With `below`, only while the stage has
-- leased or done fewer of the stored rows than that.
-- ok <lease> | refused | no_stage

stock.groups()
if not declared[stage] then return {'no_stage'} end
local ids = rest()
for _, id in ipairs(ids) do
  if not entry(id) then return {'refused'} end
  local status = entry(id).stages[stage]
  if status ~= WAITING and (status ~= UNREADY or needs(stage)) then return {'refused'} end
end
if below and counter('items') - rows_in(stage, UNREADY) - rows_in(stage, WAITING) >= below then
  return {'refused'}
end
for _, id in ipairs(ids) do set_status(id, stage, LEASED) end
return {'ok', grant(stage, nil, {ME}, ids)}
