-- One row, with a part for each cell. Without a key, the lowest of the first thousand found.

load_state()
local id = tonumber(key)
local found = not id and call('HSCAN', ROWS, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  local number = tonumber(found[i])
  if number and (not id or number < id) then id = number end
end
if not (id and entry(int(id))) then return {} end
id = int(id)
local cells, parts = {}, {}
for _, owner in ipairs({group_of(id), id}) do
  for column, cell in pairs(entry(owner).cells) do cells[column] = cell end
end
for column, cell in pairs(cells) do
  parts[#parts + 1] = {column, call('HGET', RECORDS, cell[2]), cell[5] ~= '-' and cell[3]}
end
return {id, parts}
