-- Describes the rows that have changed after revision `since`, or else all rows. A line is a row,
-- then a word for each fact: "whole=column", "partial=column", "l=stage", "d=stage", and
-- "<failed attempts>=stage".
-- ok <revision> <whether these are all rows> <lines>

if not state.revision then remember('revision', 1) end
if watching == 1 then remember('watching', 1) end
local all = since == 0 or since < recall('removal') or since > recall('revision')
local lines = {}
for _, id in ipairs(all and call('HKEYS', ROWS) or call('ZRANGEBYSCORE', REVISED, '(' .. int(since), '+inf')) do
  local row = tonumber(id) and entry(id)
  if row then
    local facts = {id}
    for column, cell in pairs(row.cells) do facts[#facts + 1] = (cell[4] == '' and 'whole=' or 'partial=') .. column end
    for column in pairs(entry(group_of(id)).cells) do
      if not row.cells[column] then facts[#facts + 1] = 'whole=' .. column end
    end
    for stage, status in pairs(row.stages) do
      if status ~= WAITING then facts[#facts + 1] = status .. '=' .. stage end
    end
    for stage, tries in pairs(row.tries) do facts[#facts + 1] = int(tries) .. '=' .. stage end
    lines[#lines + 1] = table.concat(facts, ' ')
  end
end
return {'ok', state.revision, all and 1 or 0, table.concat(lines, '\n')}
