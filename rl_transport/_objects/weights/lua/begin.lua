-- Opens a draft, and tells its publisher what it needs to know. `losses` counts the versions that were found
-- unreadable: after one more, no patch may build on what was sent before. A repeat changes nothing.

local Uploads = require('weights.uploads')
local Versions = require('weights.versions')

-- The seat's earlier drafts are no longer its to abandon once they are published.
for _, draft in ipairs(call('SMEMBERS', Uploads.drafts_of(ME))) do
  if not Uploads.is_open(draft) then call('SREM', Uploads.drafts_of(ME), draft) end
end
call('SADD', Uploads.drafts_of(ME), args.draft)
call('HSETNX', Uploads.OPEN, args.draft, 0)
return {'ok', setting('delta') == 'true' and 1 or 0, counter('dropped_lost') + counter('dropped_corrupt'),
  Versions.newest() or 0, Versions.some_retained()}
