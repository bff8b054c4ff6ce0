-- Lists the groups that were dropped last, the latest first. Reads only.

local Dropping = require('table.dropping')

return {'ok', limit('group_size'), call('LRANGE', Dropping.DROPS, 0, -1)}
