-- Adds a stored upload to a draft, for a piece that has not changed. The refusals are those of upload.lua.

local Uploads = require('weights.uploads')

if not Uploads.is_open(args.draft) then return {'no_draft'} end
if not Uploads.is_stored(args.id) then return {'no_base'} end
Uploads.use(args.draft, args.id)
return {'ok'}
