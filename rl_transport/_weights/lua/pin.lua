-- Reads the newest version and pins it, if it is later than `after` and labelled `min_version` or
-- higher. A repeat moves the same pin.
-- ok <serial> <label> <record> | none <newest label, if there is one>

local serial = call('ZRANGE', ORDER, -1, -1)[1]
local label = serial and string.match(call('HGET', VERSIONS, serial), '^%S+')
if not serial or tonumber(serial) <= after or tonumber(label) < (min_version or -math.huge) then
  if after == 0 then note_wait(min_version and 'version ' .. int(min_version) or 'version') end
  return {'none', label}
end
call('ZADD', PINS, serial, ME .. ' ' .. read)
return {'ok', serial, label, call('HGET', RECORDS, serial)}
