-- An upload is a piece as it is stored: whole, or as a patch for an earlier upload, its parent. A draft lists the
-- uploads that one process has made or reused for one version. An upload stays while a draft or a child uses it.

local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local M = ...

M.UPLOADS = OBJECT .. 'uploads' -- id -> "size payload parent base", with "-" for no parent or base
M.RECORDS = OBJECT .. 'upload_records' -- id -> record
M.USES = OBJECT .. 'upload_uses' -- id -> how many drafts and children use it
M.CHECKSUMS = OBJECT .. 'upload_checksums' -- id -> checksum, for one that was moved out of its slot
M.OPEN = OBJECT .. 'open_drafts' -- draft that is not published yet -> the bytes that it has added

function M.list_of(draft) return OBJECT .. 'draft:' .. draft end
function M.drafts_of(seat) return OBJECT .. 'drafts_of:' .. seat end

function M.parse_upload(id) return string.match(call('HGET', M.UPLOADS, id) or '', '^(%d+) (%S+) (%S+) (%S+)$') end
function M.is_stored(id) return call('HEXISTS', M.UPLOADS, id) == 1 end
function M.is_open(draft) return call('HEXISTS', M.OPEN, draft) == 1 end

function M.use(draft, id)
  call('RPUSH', M.list_of(draft), id)
  call('HINCRBY', M.USES, id, 1)
end

-- `parent` is an upload whose child has just been freed.
function M.free_drafts_step(job)
  local id = job.parent or call('LPOP', M.list_of(job.drafts[#job.drafts]))
  job.parent = nil
  if not id then
    table.remove(job.drafts)
    return #job.drafts == 0
  end
  if call('HINCRBY', M.USES, id, -1) > 0 then return end
  local size, payload, parent = M.parse_upload(id)
  for _, key in ipairs({M.UPLOADS, M.RECORDS, M.USES, M.CHECKSUMS}) do call('HDEL', key, id) end
  Payloads.free(payload)
  count('bytes', -tonumber(size))
  spend(8)
  job.parent = parent ~= '-' and parent or nil
end

function M.free_drafts(drafts)
  if #drafts > 0 then Jobs.start_job('free_drafts', M.free_drafts_step, {drafts = drafts}) end
end

-- Frees those of a seat's drafts that have not been published.
function M.abandon(seat, drafts)
  local open = {}
  for _, draft in ipairs(drafts) do
    call('SREM', M.drafts_of(seat), draft)
    if call('HDEL', M.OPEN, draft) == 1 then open[#open + 1] = draft end
  end
  M.free_drafts(open)
end
