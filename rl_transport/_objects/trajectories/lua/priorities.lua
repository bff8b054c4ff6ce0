-- Takes pairs of a page and the number of the last update that the reader has. For as many pages as fit in one reply,
-- gives the number of the latest update and those that the reader lacks. Reads only.

local Log = require('trajectories.log')

local MOST_UPDATES, MOST_BYTES = 4096, 4 * 1048576

local found, updates, bytes = {}, 0, 0
for i = REST, #ARGV, 2 do
  if updates > MOST_UPDATES or bytes > MOST_BYTES then break end
  local page, after = ARGV[i], tonumber(ARGV[i + 1])
  local number = tonumber(call('HGET', Log.PAGES, page) or 0)
  local list = number > after and call('LRANGE', Log.updates_of(tonumber(page)), int(after - number), -1) or {}
  for _, update in ipairs(list) do bytes = bytes + #update end
  found[#found + 1], updates = {number, list}, updates + #list
end
return {'ok', int(recall('floor')), int(recall('end')), found}
