-- Adds an update to a page of priorities, and says whether the page should be compacted. priorities.py explains them.

local Log = require('trajectories.log')

local LONG_LIST, LONG_BYTES = 128, 1048576

if (args.page + 1) * Log.PAGE_KEYS <= recall('floor') then return {'ok', 0, 0} end
local page = int(args.page)
local length = call('RPUSH', Log.updates_of(page), args.update)
local bytes = call('HINCRBY', Log.PAGE_BYTES, page, #args.update)
Log.note_priority(args.top)
remember('updates', math.max(now(), recall('updates') + 1))
return {'ok', call('HINCRBY', Log.PAGES, page, 1), (length > LONG_LIST or bytes > LONG_BYTES) and 1 or 0}
