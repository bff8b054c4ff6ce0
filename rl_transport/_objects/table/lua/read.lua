-- Reads the cells of the first page of the rows in rest(), which has `covered` rows. It waits until all cells are
-- there, and lists some of the `missing` ones as row and column. With `stage`, the rows are leased, and it reads what
-- they have.

local Cells = require('table.cells')
local Ending = require('delivery.ending')
local Items = require('table.items')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

local ids, asked, missing = rest(math.min(#ARGV - REST + 1, Items.page())), split(args.columns), {}
local lacks_rows = false
Items.present(ids)
for _, id in ipairs(args.stage == '' and ids or {}) do
  if not Rows.entry(id) and Ranges.freed_until(tonumber(id)) then return {'gone', id} end
  lacks_rows = lacks_rows or not Rows.entry(id)
  for _, column in ipairs(#missing < 2000 and asked or {}) do
    local cell = Rows.entry(id) and Rows.cell_of(id, column)
    if not cell or (cell[Rows.UNFINISHED] ~= '' and args.partial == 0) then
      missing[#missing + 1], missing[#missing + 2] = id, column
    end
  end
end
if #missing == 0 then return {'ok', Cells.cells_for(ids, asked, args.stage ~= '' and args.stage or '='), #ids} end
if lacks_rows and Ending.is_finished() then return {'finished'} end
local notes = Writers.failures_since(args.opened, function() return true end)
if notes then return {'workers_failed', notes} end
remember('reading', 1)
Seats.note_wait('cell ' .. missing[1] .. ' ' .. missing[2])
return {'waiting', missing}
