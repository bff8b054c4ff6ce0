-- Taking payloads into an object and freeing them, and what all write scripts have in common.

local Ledger = require('payload.ledger')
local M = ...

-- The ledger is brought up to date once, at the end of a script.
local adopted, freed = {}, {}
function M.update_ledger()
  if #adopted > 0 then in_pieces('SADD', OBJECT .. 'payloads', Ledger.occupy(adopted)) end
  if #freed > 0 then
    in_pieces('SREM', OBJECT .. 'payloads', freed)
    Ledger.forget_payloads(freed)
  end
  adopted, freed = {}, {}
end
at_end.ledger = M.update_ledger

-- Lua copies and hashes every byte of the records that it reads, so larger ones make pages shorter.
M.PAGE_BYTES = PAGE * 4096
local function largest_record() return tonumber(state.largest_record or 4096) end
function M.records_in_a_page() return math.max(1, math.floor(M.PAGE_BYTES / largest_record())) end

-- Takes a staged payload into the object's care. Returns its id.
function M.adopt(location, size)
  if location == '-' then
    if size and #size > 3 and tonumber(size) > largest_record() then remember('largest_record', size) end
    count('via_inline', 1)
    return '-'
  end
  local carrier, id = string.match(location, '^(%a+):([^:]+)')
  count('via_' .. carrier, 1)
  adopted[#adopted + 1] = location
  return id
end

function M.free(id)
  if id ~= '-' then freed[#freed + 1] = id end
end

-- A write script gets its entries in rest(), each as size, location, record and its own arguments.
-- The location ASKING means that the writer has staged nothing yet and asks whether it may.
-- Its reply starts with a status, such as ok, blocked or room, and how many entries it has taken.
M.ASKING = '?'

-- The status that tells the writer to stage its payloads again, if it must.
function M.staging_fault()
  if args.readers_version ~= '' and args.readers_version ~= (state.readers_version or '0') then
    return 'readers_changed' -- it has chosen the carrier for other readers than there are now
  end
  -- The writer has sent these chunks just before the script, without waiting for Redis to take them.
  local chunks = args.sent_along ~= '' and split(args.sent_along)
  return chunks and call('EXISTS', unpack(chunks)) < #chunks and 'chunks_missing'
end

-- The ids of the caller's payloads that have been freed. They stay listed until it names the last
-- one that it has `reclaimed`, so that a lost reply loses none.
function M.freed_slots(reclaimed)
  local key = PREFIX .. 'member:' .. MEMBER .. ':freed'
  local position = reclaimed ~= '-' and call('LPOS', key, reclaimed, 'MAXLEN', PAGE)
  if position then call('LTRIM', key, position + 1, -1) end
  return call('LRANGE', key, 0, PAGE - 1)
end

-- What every write adds to its reply. A writer without slots does not ask.
function M.write_details() return args.reclaimed ~= '' and M.freed_slots(args.reclaimed) or {} end
