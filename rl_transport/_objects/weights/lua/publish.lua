-- Adds one version, and frees old ones. The entry's first argument is its label, by default one above the last. For a
-- version in pieces, the entry is the manifest, and further arguments are: the size of the values; each draft with its
-- number of uploads; the first rank's ticket, if there are ranks; and the host that has all the pieces, if any.
-- "delta" asks for pieces instead of one record. "no_draft" means that uploads are gone; "over", that the meeting is.

local Launches = require('run.launches')
local Payloads = require('payload.payloads')
local Ranks = require('weights.ranks')
local Uploads = require('weights.uploads')
local Versions = require('weights.versions')

local size, location, record, label, whole_size, listed, ticket, host = unpack(rest(8))
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
if not listed and tonumber(size) > 65536 and setting('delta') == 'true' then return {'delta', 0} end
if listed and ticket ~= '' and not Ranks.is_leading(ticket) then return {'over', 0} end
local drafts, cost = {}, tonumber(size)
for draft, uploads in string.gmatch(listed or '', '(%S+) (%d+)') do
  local added = call('HGET', Uploads.OPEN, draft)
  if not added or call('LLEN', Uploads.list_of(draft)) < tonumber(uploads) then return {'no_draft', 0} end
  drafts[#drafts + 1], cost = draft, cost + tonumber(added)
end
if location == Payloads.ASKING then return {'room', 0} end

if label == '' then label = int((Versions.last_label() or 0) + 1) end
local serial = int(math.max(now(), recall('serial') + 2)) -- a host's draft goes by the serial between
remember('serial', serial)
remember('label', label)
remember('publisher', Launches.signature(MEMBER))
local version = label .. ' ' .. size .. ' ' .. Payloads.adopt(location)
if listed then
  version = table.concat({version, whole_size, int(cost), host ~= '' and host or '-'}, ' ')
  in_pieces('HDEL', Uploads.OPEN, drafts)
  call('HSET', Versions.DRAFTS, serial, table.concat(drafts, ' '))
  if ticket ~= '' then
    Ranks.end_meeting(function() return 'published ' .. label .. ' ' .. serial end)
    remember('failed_call', 0)
  end
end
call('HSET', Versions.VERSIONS, serial, version)
call('HSET', Versions.RECORDS, serial, record)
call('ZADD', Versions.ORDER, serial, serial)
call('ZADD', Versions.LABELS, 0, label .. ' ' .. serial)
count('produced', 1)
count('items', 1)
count('bytes', tonumber(size))
call('ZREMRANGEBYSCORE', Versions.LOADED, '-inf', int(counter('produced') - limit('keep')))
Versions.prune()
wake('data')
return {'ok', 1, label, serial}
