-- Adds one upload to a draft. The entry's arguments are, for a patch, the checksum of the piece that it applies to,
-- and the upload that it keeps stored as its parent. "no_draft" and "no_base" mean that the draft or parent is gone.

local Payloads = require('payload.payloads')
local Uploads = require('weights.uploads')

local size, location, record, base, parent = unpack(rest(5))
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
if not Uploads.is_open(args.draft) then return {'no_draft', 0} end
if parent ~= '' and not Uploads.is_stored(parent) then return {'no_base', 0} end
if location == Payloads.ASKING then return {'room', 0} end

local payload = Payloads.adopt(location)
local id = payload
if payload == '-' then -- it is a time, as a serial is
  id = int(math.max(now(), recall('upload') + 1))
  remember('upload', id)
end
call('HSET', Uploads.UPLOADS, id,
  table.concat({size, payload, parent ~= '' and parent or '-', base ~= '' and base or '-'}, ' '))
call('HSET', Uploads.RECORDS, id, record)
Uploads.use(args.draft, id)
if parent ~= '' then call('HINCRBY', Uploads.USES, parent, 1) end
call('HINCRBY', Uploads.OPEN, args.draft, size)
count('bytes', tonumber(size))
return {'ok', 1, id, location}
