-- Goes through one page of the spans, and lists the cells that a stage still needs, each as the first row, the number
-- of rows and the column. Reads only.

local Items = require('table.items')
local Rows = require('table.rows')

Items.groups()
if not Rows.declared[args.stage] then return {'no_stage'} end
local page, found = call('HSCAN', Rows.ROWS, args.cursor, 'COUNT', Items.page()), {}
for i = 1, Rows.needs(args.stage) and #page[2] or 0, 2 do
  local span = tonumber(page[2][i]) and Rows.span_at(page[2][i] + 0)
  for _, column in ipairs(span and span.stages[args.stage] == Rows.UNREADY and Rows.needs(args.stage) or {}) do
    if Rows.lacks(span, column, args.stage) then
      found[#found + 1], found[#found + 2], found[#found + 3] = span.id, int(span.rows), column
    end
  end
end
return {'ok', page[1], found}
