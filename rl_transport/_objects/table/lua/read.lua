-- Reads the cells of the first page of the rows in rest(), which has `covered` rows. It waits until all cells are
-- there, and lists some of the `missing` ones as missing.lua does. With `stage`, the rows are leased, and it reads what
-- they have.

local Cells = require('table.cells')
local Ending = require('delivery.ending')
local Items = require('table.items')
local Ranges = require('delivery.ranges')
local Reading = require('table.reading')
local Rows = require('table.rows')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

local ids, asked, missing = rest(math.min(#ARGV - REST + 1, Items.page())), split(args.columns), {}
local lacks_rows = false
for _, id in ipairs(args.stage == '' and ids or {}) do
  local span = Rows.span_at(id + 0)
  if not span and Ranges.freed_until(id + 0) then return {'gone', id} end
  lacks_rows = lacks_rows or not span
  for _, column in ipairs(#missing < 3000 and asked or {}) do
    local cells = span and Rows.cells_of(span, column)
    if not cells or (cells[Cells.UNFINISHED] ~= '' and args.partial == 0) then
      missing[#missing + 1], missing[#missing + 2], missing[#missing + 3] = id, '1', column
    end
  end
end
if #missing == 0 then return {'ok', Reading.cells_for(ids, asked, args.stage ~= '' and args.stage or '='), #ids} end
if lacks_rows and Ending.is_finished() then return {'finished'} end
local notes = Writers.failures_since(args.opened, function() return true end)
if notes then return {'workers_failed', notes} end
remember('reading', 1)
Seats.note_wait('cell ' .. missing[1] .. ' ' .. missing[3])
return {'waiting', missing}
