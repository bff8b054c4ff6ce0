-- Reading cells.

local Cells = require('table.cells')
local Flow = require('table.flow')
local Payloads = require('payload.payloads')
local Rows = require('table.rows')
local M = ...

-- The records of the first of these sources, as many as one script may read.
function M.records_of(sources)
  local found, bytes = {}, 0
  while #found < #sources and bytes < Payloads.PAGE_BYTES and #found < 8 * PAGE do
    local last = math.min(#sources, #found + Payloads.records_in_a_page())
    for _, record in ipairs(call('HMGET', Cells.RECORDS, unpack(sources, #found + 1, last))) do
      found[#found + 1], bytes = record, bytes + #(record or '')
    end
  end
  return found
end

-- The words of some of the rows that a span has in a column.
function M.words_of(span, column, first, rows)
  local words = span.cells[column][Cells.WORDS]
  if rows == span.rows then return words end
  local _, from = Cells.measure(words, 1, first - span.first)
  local _, after = Cells.measure(words, from, rows)
  return string.sub(words, from, after - 1)
end

-- Describes a stretch of rows in one span as ";first rows version age attempt waited".
function M.head_of(span, first, rows, stage)
  return string.format(';%d %d %s %d %d %s', first, rows, Rows.version_of(span) or '-', span.age,
    (span.tries[stage] or 0) + 1, Flow.waited(span, stage) or '-')
end

-- Adds the head of a stretch to `parts`, and then ",column words" for each column that is `asked` for, or else for all.
-- A shared cell is ",=column word". A stage also gets the partial cells that it is to continue.
function M.list_stretch(parts, span, first, rows, asked, stage)
  parts[#parts + 1] = M.head_of(span, first, rows, stage)
  for column, cells in pairs(span.cells) do
    local is_wanted = not asked or asked[column] or cells[Cells.UNFINISHED] == stage
    if is_wanted then parts[#parts + 1] = ',' .. column .. ' ' .. M.words_of(span, column, first, rows) end
  end
  for column, cell in pairs(span.group.cells) do
    local is_wanted = (not asked or asked[column]) and not span.cells[column]
    if is_wanted then parts[#parts + 1] = ',=' .. column .. ' ' .. cell[Cells.WORDS] end
  end
  return parts
end

-- Lists the cells of some rows, in the form of Listing in reading.py:
--   columns   the columns asked for
--   rows      each stretch of rows, as above
--   sources   those that the words name
--   records   the records of the first sources, as many as fit; the caller gets the others from records.lua
function M.cells_for(ids, columns, stage)
  local parts, sources, is_listed, asked = {}, {}, {}, {}
  for _, column in ipairs(columns) do asked[column] = true end
  Rows.each_stretch(ids, function(span, first, rows) M.list_stretch(parts, span, first, rows, asked, stage) end)
  local listed = table.concat(parts)
  for source in Cells.sources_in(listed) do
    if not is_listed[source] then sources[#sources + 1], is_listed[source] = source, true end
  end
  return {table.concat(columns, ' '), listed, table.concat(sources, ' '), M.records_of(sources)}
end
