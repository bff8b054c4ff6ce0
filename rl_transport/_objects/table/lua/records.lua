-- Reads the records of the first page of the sources in rest(). "freed" means that a cell has been replaced or freed
-- since its source was listed. Reads only.

local Cells = require('table.cells')
local Reading = require('table.reading')

local sources = rest()
local records = Reading.records_of(sources)
for i, record in ipairs(records) do
  if not record and call('HEXISTS', Cells.SOURCES, sources[i]) == 0 then return {'freed'} end
end
return {'ok', records}
