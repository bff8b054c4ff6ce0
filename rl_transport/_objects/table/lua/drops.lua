-- Lists the groups that were dropped last, the latest first. Reads only.

local Rows = require('table.rows')

return {'ok', limit('group_size'), call('LRANGE', Rows.DROPS, 0, -1)}
