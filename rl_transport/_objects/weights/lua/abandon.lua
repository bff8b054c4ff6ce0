-- Frees one of the caller's drafts, unless it has been published. A repeat changes nothing.

local Uploads = require('weights.uploads')

Uploads.abandon(ME, {args.draft})
return {'ok'}
