-- Lists an upload and its ancestors, back to the whole piece but no more than `most`, and a shortcut if one is named.
-- Each comes as the checksum of the piece that it applies to, and its record. Reads only.

local Uploads = require('weights.uploads')

local function chain_of(id)
  local chain = {}
  while id ~= '-' and #chain < args.most do
    local _, _, parent, base = Uploads.parse_upload(id)
    if not parent then break end
    chain[#chain + 1], id = {base ~= '-' and base or '', call('HGET', Uploads.RECORDS, id)}, parent
  end
  return chain
end

if not Uploads.is_stored(args.upload) then return {'freed'} end
return {'ok', chain_of(args.upload), chain_of(args.shortcut), call('HGET', Uploads.CHECKSUMS, args.upload) or ''}
