-- The number of a page's latest update, and the updates that a reader lacks if it has those up to `after`. Reads only.

local Log = require('trajectories.log')

local number = tonumber(call('HGET', Log.PAGES, int(args.page)) or 0)
return {'ok', number, number > args.after and call('LRANGE', Log.updates_of(args.page), args.after - number, -1) or {}}
