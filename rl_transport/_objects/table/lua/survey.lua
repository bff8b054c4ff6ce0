-- Describes one page of the spans that have changed after the revision `since`. If the log does not reach back that
-- far, or with a `cursor`, it describes one page of all spans instead, and `is_first` marks the first such page. A line
-- is a span's first row, and then either "gone", or its number of rows and a word for each fact: "whole=column",
-- "partial=column", "l=stage" (leased), "d=stage" (done) or "<failed attempts>=stage".

local Cells = require('table.cells')
local Items = require('table.items')
local Revisions = require('table.revisions')
local Rows = require('table.rows')

if not state.revision then remember('revision', 1) end
if args.watching == 1 then remember('watching', 1) end
local is_first = args.since == 0 or args.since < recall('removal') or args.since > recall('revision')
local ids, revision, next_cursor, has_more = {}, state.revision, '', false
if is_first or args.cursor ~= '' then
  local page = call('HSCAN', Rows.ROWS, is_first and '0' or args.cursor, 'COUNT', Items.page())
  for i = 1, #page[2], 2 do ids[#ids + 1] = tonumber(page[2][i]) and page[2][i] or nil end
  next_cursor, has_more = page[1] ~= '0' and page[1] or '', page[1] ~= '0' or not is_first
  revision = is_first and revision or int(args.since)
else
  local since = '(' .. int(args.since)
  local beyond = call('ZRANGEBYSCORE', Revisions.REVISED, since, '+inf', 'WITHSCORES', 'LIMIT', Items.page(), 1)
  if beyond[1] then revision, has_more = int(tonumber(beyond[2])), true end
  ids = call('ZRANGEBYSCORE', Revisions.REVISED, since, revision)
end

local lines = {}
for i, id in ipairs(ids) do
  local span = Rows.span_at(id + 0)
  local facts = {id, span and int(span.rows) or 'gone'}
  if span then
    for column, cells in pairs(span.cells) do
      facts[#facts + 1] = (cells[Cells.UNFINISHED] == '' and 'whole=' or 'partial=') .. column
    end
    for column in pairs(span.group.cells) do
      if not span.cells[column] then facts[#facts + 1] = 'whole=' .. column end
    end
    for stage, status in pairs(span.stages) do
      if status ~= Rows.WAITING then facts[#facts + 1] = status .. '=' .. stage end
    end
    for stage, tries in pairs(span.tries) do facts[#facts + 1] = int(tries) .. '=' .. stage end
  end
  lines[i] = table.concat(facts, ' ')
end
return {'ok', revision, is_first and 1 or 0, next_cursor, has_more and 1 or 0, table.concat(lines, '\n')}
