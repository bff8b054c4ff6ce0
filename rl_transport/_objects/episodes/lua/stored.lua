-- Lists one page of the numbers that have something stored. Reads only.

local Index = require('episodes.index')

return {'ok', Index.scan(args.cursor)}
