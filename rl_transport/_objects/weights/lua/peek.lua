-- The newest weights, or the last with the key as their label. A run of format 1 has no index of labels, so they are
-- also looked for one by one.

local Versions = require('weights.versions')

local function found(serial)
  local label = Versions.parse_version(call('HGET', Versions.VERSIONS, serial))
  return (args.key == '' or args.key == label) and {'ok', label, {{'', call('HGET', Versions.RECORDS, serial)}}}
end

local serial = args.key == '' and Versions.newest() or Versions.labelled(args.key)
if serial then return found(serial) end
for _, each in ipairs(call('EXISTS', Versions.LABELS) == 0 and call('ZREVRANGE', Versions.ORDER, 0, -1) or {}) do
  if found(each) then return found(each) end
end
return {'ok'}
