-- One row, with a part for each cell. Without a key, the lowest of the first thousand found.

local Rows = require('table.rows')

local id = tonumber(args.key)
local found = not id and call('HSCAN', Rows.ROWS, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  local number = tonumber(found[i])
  if number and (not id or number < id) then id = number end
end
if not (id and Rows.entry(int(id))) then return {'ok'} end
id = int(id)
local cells, parts = {}, {}
for _, owner in ipairs({Rows.group_of(id), id}) do
  for column, cell in pairs(Rows.entry(owner).cells) do cells[column] = cell end
end
for column, cell in pairs(cells) do
  local length_in_bundle = cell[Rows.START] ~= '-' and cell[Rows.LENGTH]
  parts[#parts + 1] = {column, call('HGET', Rows.RECORDS, cell[Rows.SOURCE]), 0, length_in_bundle}
end
return {'ok', id, parts}
