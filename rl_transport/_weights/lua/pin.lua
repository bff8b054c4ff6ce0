-- Reads the newest version and pins it, if it is later than `after` and labelled `min_version` or
-- higher. A repeat moves the same pin.
-- ok <serial> <label> <record> | none <newest label, if there is one>

local serial = call('ZRANGE', ORDER, -1, -1)[1]
if not serial then return {'none'} end
local label = string.match(call('HGET', VERSIONS, serial), '^%S+')
if tonumber(serial) <= after or tonumber(label) < (min_version or -math.huge) then
  return {'none', label}
end
call('ZADD', PINS, serial, ME .. ' ' .. read)
return {'ok', serial, label, call('HGET', RECORDS, serial)}
