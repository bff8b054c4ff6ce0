-- Lists one page of the numbers that have something stored. Reads only.

local Parts = require('episodes.parts')

local page, numbers = call('HSCAN', Parts.INDEX, args.cursor, 'COUNT', PAGE), {}
for i = 1, #page[2], 2 do numbers[#numbers + 1] = page[2][i] end
return {'ok', page[1], numbers}
