-- Where a worker that counts by itself goes on. "again" means that the search needs another call. The worker must ask
-- before each number up to the last doubtful one, since any of those may be taken.

local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local Storing = require('episodes.storing')

local following = Storing.own_next()
Storing.save_cursor()
if not following then return {'again'} end
local last_doubtful = math.max(call('ZSCORE', Parts.NAMED, args.worker) or -1,
  call('ZRANGE', Ranges.FREED, -1, -1, 'WITHSCORES')[2] or -1)
return {'ok', int(following), Storing.numbering, Storing.is_finished and 1 or 0, int(last_doubtful)}
