-- Goes through one page of the rows, and lists the cells that a stage still needs, each as row and column. Reads only.

local Items = require('table.items')
local Rows = require('table.rows')

Items.groups()
if not Rows.declared[args.stage] then return {'no_stage'} end
local page, found = call('HSCAN', Rows.ROWS, args.cursor, 'COUNT', Items.page()), {}
for i = 1, Rows.needs(args.stage) and #page[2] or 0, 2 do
  local id = page[2][i]
  if tonumber(id) and Rows.entry(id, page[2][i + 1]) and Rows.entry(id).stages[args.stage] == Rows.UNREADY then
    for _, column in ipairs(Rows.lacks(id, args.stage)) do found[#found + 1], found[#found + 2] = id, column end
  end
end
return {'ok', page[1], found}
