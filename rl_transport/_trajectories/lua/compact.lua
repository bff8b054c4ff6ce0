-- Replaces a page's updates up to `number` by one that has the same effect. A repeat changes nothing.

local Log = require('trajectories.log')

local page, key = int(args.page), Log.updates_of(args.page)
local later = tonumber(call('HGET', Log.PAGES, page) or 0) - args.number
local index = call('LLEN', key) - 1 - later
if later >= 0 and index > 0 then
  call('LSET', key, index, args.update)
  call('LTRIM', key, index, -1)
  call('HDEL', Log.PAGE_BYTES, page)
end
return {'ok'}
