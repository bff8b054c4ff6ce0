-- Taking payloads into an object and freeing them, and what all write scripts have in common.

local Ledger = require('payload.ledger')
local M = ...

-- Lua copies and hashes every byte of the records that it reads, so larger ones make pages shorter.
M.PAGE_BYTES = PAGE * 4096
function M.records_in_a_page() return math.max(1, math.floor(M.PAGE_BYTES / (state.largest_record or 4096))) end

-- Takes a staged payload into the object's care. Returns its id. `items` is for a bundle of several.
function M.adopt(location, size, items)
  if location == '-' then
    if size and size + 0 > (state.largest_record or 4096) + 0 then remember('largest_record', size) end
    count('via_inline', items or 1)
    return '-'
  end
  local carrier, id = Ledger.occupy(location)
  call('SADD', OBJECT .. 'payloads', id)
  count('via_' .. carrier, items or 1)
  return id
end

function M.free(id)
  if id == '-' then return end
  call('SREM', OBJECT .. 'payloads', id)
  Ledger.forget_payload(id)
end

-- A write script gets its entries in rest(), each as sizes, location, record and its own arguments.
-- The location ASKING means that the writer has staged nothing yet and asks whether it may.
-- Its reply starts with a status, such as ok, blocked or room, and how many entries it has taken. "split" and "tight"
-- ask for the next entry, a bundle, to be cut after so many items or, with 0, into single ones.
-- `is_first` says that the caller's seat has stored nothing yet.
M.ASKING = '?'

-- The status that tells the writer to stage its payloads again, if it must.
function M.staging_fault()
  if args.readers_version ~= '' and args.readers_version ~= (state.readers_version or '0') then
    return 'readers_changed' -- it has chosen the carrier for other readers than there are now
  end
  -- The writer has sent these chunks just before the script, without waiting for Redis to take them.
  if args.sent_along == '' then return end
  for chunk in string.gmatch(args.sent_along, '%S+') do
    if call('EXISTS', chunk) == 0 then return 'chunks_missing' end
  end
end

-- The ids of the caller's payloads that have been freed. They stay listed until it names the last
-- one that it has `reclaimed`, so that a lost reply loses none.
function M.freed_slots(reclaimed)
  local key = PREFIX .. 'member:' .. MEMBER .. ':freed'
  local position = reclaimed ~= '-' and call('LPOS', key, reclaimed, 'MAXLEN', PAGE)
  local first = position and position + 1 or 0
  local ids = call('LRANGE', key, first, first + PAGE - 1)
  if position then call('LTRIM', key, first, -1) end
  return ids
end

-- What every write adds to its reply. A writer without slots does not ask.
function M.write_details() return args.reclaimed ~= '' and M.freed_slots(args.reclaimed) or {} end
