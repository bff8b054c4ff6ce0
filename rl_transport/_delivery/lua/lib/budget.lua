-- An object's limits on items and bytes, and the writers that wait for room under them.
--
-- Every object with a budget has the setting max_bytes. Its own module `items` provides:
--   stored()   how many items are charged for bookkeeping
--   room()     how many more items its limits allow
--   by_urgency(blocked)  optional: the waiters, each followed by its size, in the order in which they are to get room
--   slack()    optional: bytes that freed items still take up

local Bundles = require('payload.bundles')
local Items = require('kind.items')
local M = ...

-- waiter -> the bytes that it waits to write. A waiter is a word that names the writer, such as its token.
M.BLOCKED = OBJECT .. 'blocked'

-- Beside an item's own bytes, Redis spends up to about this much on listing it, which is far more than a small item
-- takes. The first few items are let off, so that a budget for a handful of items holds them.
local BOOKKEEPING, LET_OFF = 512, 128

-- What the `nth` stored item takes from max_bytes.
function M.cost(size, nth) return nth > LET_OFF and size + BOOKKEEPING or size end

-- How many more items and bytes the limits allow, and how many items are charged for bookkeeping.
function M.room()
  local stored = Items.stored()
  local bytes = (limit('max_bytes') or math.huge) - counter('bytes') - BOOKKEEPING * math.max(0, stored - LET_OFF)
  return Items.room(), bytes - (Items.slack and Items.slack() or 0), stored
end

-- What so many `more` items take from max_bytes beside their own bytes, after those that are `stored`.
function M.bookkeeping(stored, more)
  return BOOKKEEPING * (math.max(0, stored + more - LET_OFF) - math.max(0, stored - LET_OFF))
end

-- Whether items fit, as they would one after the other. The last one's bookkeeping may go past the limit.
function M.has_room(items, size)
  local free_items, free_bytes, stored = M.room()
  return items <= free_items and size + M.bookkeeping(stored, items - 1) <= free_bytes
end

-- How many of the first items of a bundle fit.
local function fitting_of(sizes)
  local low, high = 0, Bundles.measure(sizes)
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if M.has_room(middle, Bundles.bytes_of(sizes, 0, middle)) then low = middle else high = middle - 1 end
  end
  return low
end

-- `state.is_full` says that the latest write did not fit, and that nothing has been freed since. A
-- reader that waits for more items than are stored then knows that they will never come.
local has_refused = false
function M.note_full()
  if not state.is_full then wake('data') end
  remember('is_full', 1)
  has_refused = true
end

function M.note_not_full()
  if not has_refused then remember('is_full', nil) end
end

function M.block(waiter, size)
  call('ZADD', M.BLOCKED, size, waiter)
  remember('has_blocked', 1) -- spares the other writes a command
  return 'blocked'
end

-- For a bundle that does not fit whole: the writer's status, and how many of the items fit. Splitting costs a copy, so
-- while readers have plenty left, "tight" says that it may pay to wait a moment for the rest of the room.
-- The writer is not woken before there is room for the bytes of its `turn`, if it has one.
function M.hold_back(waiter, sizes, turn)
  local fitting, items, bytes = fitting_of(sizes), Bundles.measure(sizes)
  local least = fitting == 0 and Bundles.bytes_of(sizes, 0, 1) or bytes + M.bookkeeping(Items.stored(), items - 1)
  M.block(waiter, math.max(least, turn or 0))
  if fitting == 0 then return 'blocked', 0 end
  return counter('items') >= 2 * items and 'tight' or 'split', fitting
end

function M.unblock(waiter)
  if state.has_blocked then call('ZREM', M.BLOCKED, waiter) end
end

-- Wakes as many blocked writers as there is room for.
function M.make_room()
  M.note_not_full()
  if not state.has_blocked then return end
  local blocked = call('ZRANGE', M.BLOCKED, 0, 999, 'WITHSCORES')
  if #blocked == 0 then return remember('has_blocked', nil) end
  local items, bytes, stored = M.room()
  if Items.by_urgency and #blocked > 2 then blocked = Items.by_urgency(blocked) end
  for i = 1, #blocked, 2 do
    local size = tonumber(blocked[i + 1])
    if items < 1 or bytes < size then break end
    items, bytes, stored = items - 1, bytes - M.cost(size, stored + 1), stored + 1
    M.unblock(blocked[i])
    wake('room:' .. blocked[i])
  end
end
