-- The ledger of payloads that lie outside their records: payload id -> present location.
-- A location is carrier:id:size:writer:area:slot. An inline frame has '-' as its location and its id.

local Presence = require('run.presence')
local M = ...

M.LEDGER = PREFIX .. 'payloads'
M.AREAS = PREFIX .. 'areas' -- file name -> how many payloads it holds
M.GARBAGE = PREFIX .. 'garbage' -- locations whose chunks a client must delete
M.TO_FREE = PREFIX .. 'doomed' -- ids that wait to be freed; the stored format fixes this name
M.TO_FREE_LATER = PREFIX .. 'doomed_later' -- keys of further such sets

function M.parse_location(location)
  return string.match(location, '^(%a+):([^:]+):(%d+):(%x+):(%d+):')
end

-- Enters a location in the ledger. Returns its carrier and its id.
function M.occupy(location)
  local carrier, id, _, writer, area = M.parse_location(location)
  call('HSET', M.LEDGER, id, location)
  if carrier ~= 'redis' then call('HINCRBY', M.AREAS, writer .. '-' .. area, '1') end
  return carrier, id
end

local chunks_left = 2 * PAGE

function M.vacate(location)
  local carrier, id, size, writer, area = M.parse_location(location or '')
  if carrier == 'redis' then
    local chunks = math.ceil(size / 1048448) -- as in chunks.py
    -- In a cluster, chunks lie on other shards, where only the caller can delete them.
    if ARGV[4] == '1' or chunks > chunks_left then
      at_end.has_chunks_to_delete = true
      return call('SADD', M.GARBAGE, location)
    end
    local stem = 'rlt:' .. string.sub(PREFIX, 6, -3) .. ':chunk:' .. location .. ':'
    for i = 0, chunks - 1 do call('UNLINK', stem .. i) end
    chunks_left = chunks_left - chunks
  elseif carrier then
    local file = writer .. '-' .. area
    local emptied = call('HINCRBY', M.AREAS, file, '-1') <= 0
    if emptied then call('HDEL', M.AREAS, file) end
    if Presence.is_alive(writer) then
      call('RPUSH', PREFIX .. 'member:' .. writer .. ':freed', id)
    elseif emptied then
      call('HINCRBY', RUN, 'news', 1)
      at_end.has_files_to_delete = true
    end
  end
end

function M.forget_payload(id)
  M.vacate(call('HGET', M.LEDGER, id))
  call('HDEL', M.LEDGER, id)
end

-- Frees all the object's payloads; the caller does the work afterwards, a page at a time.
function M.free_all()
  if call('EXISTS', OBJECT .. 'payloads') == 0 then return end
  local key = M.TO_FREE .. ':' .. int(call('HINCRBY', RUN, 'doomed', 1))
  call('RENAME', OBJECT .. 'payloads', key)
  call('RPUSH', M.TO_FREE_LATER, key)
  at_end.has_chunks_to_delete = true
end
