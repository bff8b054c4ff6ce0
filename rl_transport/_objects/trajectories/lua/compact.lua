-- Takes triples of a page, a number and an update, which replaces the page's updates up to that number and has the same
-- effect. A repeat changes nothing.

local Log = require('trajectories.log')

for i = REST, #ARGV, 3 do
  local page, number, update = unpack(ARGV, i, i + 2)
  local key = Log.updates_of(tonumber(page))
  local later = tonumber(call('HGET', Log.PAGES, page) or 0) - tonumber(number)
  local index = call('LLEN', key) - 1 - later
  if later >= 0 and index > 0 then
    call('LSET', key, int(index), update)
    call('LTRIM', key, int(index), -1)
    call('HDEL', Log.PAGE_BYTES, page)
  end
end
return {'ok'}
