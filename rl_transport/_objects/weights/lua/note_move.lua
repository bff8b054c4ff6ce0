-- Notes the checksum of a payload that is about to be moved into Redis. "other" means that it is no upload. A repeat
-- changes nothing.

local Uploads = require('weights.uploads')

if not Uploads.is_stored(args.id) then return {'other'} end
call('HSET', Uploads.CHECKSUMS, args.id, args.checksum)
return {'ok'}
