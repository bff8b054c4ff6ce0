-- The ledger of payloads that lie outside their records: payload id -> present location.
-- A location is carrier:id:size:writer:area:slot. An inline frame has '-' as its location and its id.

local Payloads = require('payload.payloads')
local Presence = require('run.presence')
local M = ...

M.LEDGER = PREFIX .. 'payloads'
M.AREAS = PREFIX .. 'areas' -- file name -> how many payloads it holds
M.GARBAGE = PREFIX .. 'garbage' -- locations whose chunks a client must delete
M.TO_FREE = PREFIX .. 'doomed' -- ids that wait to be freed; the stored format fixes this name
M.TO_FREE_LATER = PREFIX .. 'doomed_later' -- keys of further such sets
local CHUNK_BYTES = 1048448

function M.parse_location(location)
  return string.match(location, '^(%a+):([^:]+):(%d+):(%x+):(%d+):')
end

-- Enters locations in the ledger. Returns their ids.
function M.occupy(locations)
  local ids, entries, files = {}, {}, {}
  for i, location in ipairs(locations) do
    local carrier, id, _, writer, area = M.parse_location(location)
    ids[i], entries[2 * i - 1], entries[2 * i] = id, id, location
    if carrier ~= 'redis' then add_to(files, writer .. '-' .. area, id) end
  end
  in_pieces('HSET', M.LEDGER, entries)
  for file, held in pairs(files) do call('HINCRBY', M.AREAS, file, #held) end
  return ids
end

function M.vacate(locations)
  local files, chunks, garbage = {}, {}, {}
  for _, location in ipairs(locations) do
    local carrier, id, size, writer, area = M.parse_location(location or '')
    local chunk_count = carrier == 'redis' and math.ceil(tonumber(size) / CHUNK_BYTES)
    -- In a cluster, chunks lie on other shards, where only the caller can delete them.
    if chunk_count and (ARGV[4] == '1' or #chunks + chunk_count > 2 * PAGE) then
      garbage[#garbage + 1] = location
    elseif chunk_count then
      local stem = 'rlt:' .. string.sub(PREFIX, 6, -3) .. ':chunk:' .. location .. ':'
      for i = 0, chunk_count - 1 do chunks[#chunks + 1] = stem .. int(i) end
    elseif carrier then
      add_to(files, writer .. '-' .. area, id)
    end
  end
  in_pieces('UNLINK', KEYS[2], chunks)
  in_pieces('SADD', M.GARBAGE, garbage)
  at_end.has_chunks_to_delete = at_end.has_chunks_to_delete or #garbage > 0
  for file, ids in pairs(files) do
    local emptied = call('HINCRBY', M.AREAS, file, -#ids) <= 0
    if emptied then call('HDEL', M.AREAS, file) end
    if Presence.is_alive(member_of(file)) then
      in_pieces('RPUSH', PREFIX .. 'member:' .. member_of(file) .. ':freed', ids)
    elseif emptied then
      call('HINCRBY', RUN, 'news', 1)
      at_end.has_files_to_delete = true
    end
  end
end

function M.forget_payloads(ids)
  M.vacate(in_pieces('HMGET', M.LEDGER, ids))
  in_pieces('HDEL', M.LEDGER, ids)
end

-- Frees all the object's payloads; the caller does the work afterwards, a page at a time.
function M.free_all()
  Payloads.update_ledger()
  if call('EXISTS', OBJECT .. 'payloads') == 0 then return end
  local key = M.TO_FREE .. ':' .. int(call('HINCRBY', RUN, 'doomed', 1))
  call('RENAME', OBJECT .. 'payloads', key)
  call('RPUSH', M.TO_FREE_LATER, key)
  at_end.has_chunks_to_delete = true
end
