-- An object's limits on items and bytes, and the writers that wait for room under them.

local Items = require('kind.items')
local M = ...

-- waiter -> the bytes that it waits to write. A waiter is a handle's token, or a worker's index.
M.BLOCKED = OBJECT .. 'blocked'

-- How many more items and bytes the limits allow. A table's limit on items is called max_rows.
function M.room()
  local items = (limit('max_items') or limit('max_rows') or math.huge) - counter('items')
  if limit('max_waiting') then items = math.min(items, limit('max_waiting') - Items.depth()) end
  return items, (limit('max_bytes') or math.huge) - counter('bytes')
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

function M.unblock(waiter)
  if state.has_blocked then call('ZREM', M.BLOCKED, waiter) end
end

-- Wakes as many blocked writers as there is room for.
function M.make_room()
  M.note_not_full()
  local blocked = state.has_blocked and call('ZRANGE', M.BLOCKED, 0, 999, 'WITHSCORES') or {}
  if #blocked == 0 then return remember('has_blocked', nil) end
  local items, bytes = M.room()
  for i = 1, #blocked, 2 do
    items, bytes = items - 1, bytes - tonumber(blocked[i + 1])
    if items < 0 or bytes < 0 then break end
    M.unblock(blocked[i])
    wake('room:' .. blocked[i])
  end
end
