-- One row, with a part for each cell. Without a key, the lowest of the first thousand found.

local Cells = require('table.cells')
local Reading = require('table.reading')
local Rows = require('table.rows')
local Settings = require('run.settings')
local Upgrading = require('table.upgrading')

if not limit('group_size') then Settings.gather_state() end -- an observer converts nothing
Rows.upgraded = Upgrading.upgraded
local row = tonumber(args.key)
local found = not row and call('HSCAN', Rows.ROWS, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  local number = tonumber(found[i])
  if number and (not row or number < row) then row = number end
end
local span = row and limit('group_size') and Rows.span_at(row)
if not span then return {'ok'} end
local words, parts = {}, {}
for column, cell in pairs(span.group.cells) do words[column] = cell[Cells.WORDS] end
for column in pairs(span.cells) do words[column] = Reading.words_of(span, column, row, 1) end
for column, word in pairs(words) do
  local source, start, length = string.match(word, '^%d+:(%d+):([^:]+):(%d+)')
  local index = tonumber(string.match(start, '^#(%d+)') or '')
  parts[#parts + 1] = {column, call('HGET', Cells.RECORDS, source), index or 0, start ~= '-' and length}
end
return {'ok', int(row), parts}
