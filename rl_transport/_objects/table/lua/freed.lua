-- Lists those of the rows in rest() whose groups are not stored. Reads only.

local Rows = require('table.rows')

local freed = {}
for _, id in ipairs(rest()) do
  if call('HEXISTS', Rows.ROWS, Rows.name_of(Rows.number_at(id + 0))) == 0 then freed[#freed + 1] = id end
end
return {'ok', freed}
