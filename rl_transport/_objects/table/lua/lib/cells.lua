-- Reading cells.

local Items = require('table.items')
local Payloads = require('payload.payloads')
local Rows = require('table.rows')
local M = ...

-- The records of the first of these sources, as many as one script may read.
function M.records_of(sources)
  local found, bytes = {}, 0
  while #found < #sources and bytes < Payloads.PAGE_BYTES and #found < 8 * PAGE do
    local last = math.min(#sources, #found + Payloads.records_in_a_page())
    for _, record in ipairs(call('HMGET', Rows.RECORDS, unpack(sources, #found + 1, last))) do
      found[#found + 1], bytes = record, bytes + #(record or '')
    end
  end
  return found
end

-- Lists the cells of some rows, in the form of _Cells in reading.py. The first four fields are words joined by spaces:
--   columns          the columns asked for
--   rows             "row group version age attempt" for each
--   cells            "row-or-group column source start length" for each; `source` is a position among the records
--   unread_sources   the last sources, if their records did not fit; the caller gets those from records.lua
--   records          the records of the other sources
-- A stage also gets the partial cells that it is to continue, even if it has not asked for their columns.
function M.cells_for(ids, columns, stage)
  local rows, cells, sources, positions, seen, asked = {}, {}, {}, {}, {}, {}
  local function add(owner, column, cell)
    local source, start, length = cell[Rows.SOURCE], cell[Rows.START], string.match(cell[Rows.LENGTH], '%d+')
    if not positions[source] then sources[#sources + 1], positions[source] = source, int(#sources) end
    cells[#cells + 1] = owner .. ' ' .. column .. ' ' .. positions[source] .. ' ' .. start .. ' ' .. length
  end
  for _, column in ipairs(columns) do asked[column] = true end
  for _, id in ipairs(Items.present(ids)) do
    local row, group = Rows.entry(id), Rows.group_of(id)
    rows[#rows + 1] = id .. ' ' .. group .. ' ' .. (row.version or '-') .. ' ' .. (row.age == 0 and '0' or int(row.age))
      .. ' ' .. (row.tries[stage] and int(row.tries[stage] + 1) or '1')
    for column, cell in pairs(row.cells) do
      if asked[column] or cell[Rows.UNFINISHED] == stage then add(id, column, cell) end
    end
    for column, cell in pairs(not seen[group] and Rows.entry(group).cells or {}) do
      if asked[column] then add(group, column, cell) end
    end
    seen[group] = true
  end
  local records = M.records_of(sources)
  return {table.concat(columns, ' '), table.concat(rows, ' '), table.concat(cells, ' '),
    table.concat(sources, ' ', #records + 1), records}
end
