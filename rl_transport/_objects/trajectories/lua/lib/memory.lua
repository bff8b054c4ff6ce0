-- How much of the server's memory a trajectory buffer takes, and how much it may take.

local M = ...

local KEY_BYTES = 1048448 -- a payload is cut into keys of this size, which the allocator does not round up
local ENTRY_BYTES, PAYLOAD_BYTES = 64, 640 -- an entry's id and facts; a payload's key and its lines in the ledger
local MEASURE_AFTER_BYTES, MEASURE_AFTER_MICROSECONDS = 65536, 100000

M.NOTE_BYTES = ENTRY_BYTES
M.UPDATE_BYTES = 16 -- one key and its priority

-- What it costs to store a chunk. The allocator rounds a size up by as much as a quarter.
function M.cost(size, is_inline)
  local rest = size % KEY_BYTES
  return size - rest + math.ceil(1.25 * (rest + ENTRY_BYTES + (is_inline and 0 or PAYLOAD_BYTES)))
end

-- A page of priorities is compacted to one update for each step, and again when it has gained as much once more.
function M.reserve_for(steps)
  return (state.updates or choice('sampler') == 'prioritized') and 2 * M.UPDATE_BYTES * steps or 0
end

-- Brings the part of `bytes` that stands for priorities up to date.
function M.count_reserve()
  local reserve = M.reserve_for(recall('end') - recall('floor'))
  count('bytes', reserve - recall('reserve'))
  remember('reserve', reserve)
end

-- Without max_bytes, a buffer's `share` is half of the memory that all else on the server leaves, so any number of
-- buffers leave some free. Without maxmemory it is a quarter, since learners on that host need room for their copies.
-- A server that does not tell its memory gives no share. `added` is how many bytes this script has stored.
function M.measure(added)
  local is_recent = added < MEASURE_AFTER_BYTES and now() < recall('measured') + MEASURE_AFTER_MICROSECONDS
  if is_recent or limit('max_bytes') then return end
  local info = redis.pcall('INFO', 'memory')
  local function figure(name) return tonumber(type(info) == 'string' and string.match(info, name .. ':(%d+)') or 0) end
  local most, parts = figure('maxmemory'), 2
  if most == 0 then most, parts = figure('total_system_memory'), 4 end
  local others = math.max(0, figure('used_memory') - counter('bytes'))
  remember('share', most > 0 and math.max(1, math.floor((most - others) / parts)) or nil)
  remember('measured', now())
end

function M.budget() return limit('max_bytes') or state.share and tonumber(state.share) end
