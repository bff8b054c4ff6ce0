-- The locations of a retained version's payloads that are not in Redis. Reads only.

local Ledger = require('payload.ledger')
local Uploads = require('weights.uploads')
local Versions = require('weights.versions')

local serial, locations = call('HGET', Versions.RETAINED_LABELS, args.label), {}
if not serial then return {'ok', locations} end
local ids = {(select(3, Versions.parse_version(call('HGET', Versions.VERSIONS, serial))))}
for _, draft in ipairs(split(call('HGET', Versions.DRAFTS, serial) or '')) do
  for _, id in ipairs(call('LRANGE', Uploads.list_of(draft), 0, -1)) do ids[#ids + 1] = id end -- also its payload's
end
for _, location in ipairs(in_pieces('HMGET', Ledger.LEDGER, ids)) do
  if location and (string.find(location, '^shm') or string.find(location, '^cuda')) then
    locations[#locations + 1] = location
  end
end
return {'ok', locations}
