-- What each group has done with each item. An item is freed when all groups are done with it.
--
-- The object fills in `stock`:
--   item_limit                    the setting that limits items
--   groups()                      the groups' names
--   present(ids), size(id)        those that are stored; the bytes of one
--   remove(ids)                   deletes items, and returns their bytes
--   ready(group), coming(group)   how many items wait; whether more will without a new item
--   choose(group, wish)           takes out a list of ids for each share; or nil and a status
--   deliver(group, ids)           what a reader needs of items, as a list
--   offer(group, ids, failed)     lets leased items wait again
--   close(group, ids, leased)     the group will not be given these again
--   reject(group, id, outcome)    an item cannot be read
-- and may set finishing(group, ids), which returns those that an acknowledgement really ends, and
-- suppliers(group), the test for failures_since.
local stock = {}

-- id -> "class group=mark ...", only for items that some group is not done with. A mark is
-- consumed, KEPT, DEAD or a reason for dropping. The class is the counter that the item is in.
local MARKS = OBJECT .. 'marks'
local RESTING = OBJECT .. 'resting' -- marked by every group, and stored for a KEPT or DEAD mark
local KEPT, DEAD = 'kept', 'dropped_dead_lettered'

local read_ahead = {} -- until an item's marks change
local function marks_of(id)
  local class, listed = string.match(read_ahead[id] or call('HGET', MARKS, id) or 'items', '^(%S+)(.*)$')
  local marks = {}
  for group, mark in string.gmatch(listed, ' ([^=]+)=(%S+)') do marks[group] = mark end
  return marks, class
end

local function tally(id, class, sign, stored)
  count(class, sign)
  if not stored then return end
  local bytes = sign * stock.size(id)
  if class ~= DEAD then count('bytes', bytes) end
  if class ~= 'items' then count(class == DEAD and 'dead_letter_bytes' or 'kept_bytes', bytes) end
end

-- Stores an item's marks, moves it to the counter that they call for, and frees it if it is done.
local function reclassify(id, marks, before)
  local class, stays, listed = 'consumed', false, ''
  for _, group in ipairs(stock.groups()) do
    local mark = marks[group]
    if mark then listed = listed .. ' ' .. group .. '=' .. mark end
    stays = stays or not mark or mark == KEPT or mark == DEAD
    if not mark then
      class = 'items'
    elseif class ~= 'items' and class ~= DEAD and mark ~= KEPT and mark ~= 'consumed' then
      class = mark
    end
  end
  read_ahead[id] = nil
  if #stock.groups() == 0 then class, stays = 'items', true end
  if class ~= before or not stays then
    tally(id, before, -1, true)
    tally(id, class, 1, stays)
    if stays and class ~= 'items' then call('SADD', RESTING, id) elseif before ~= 'items' then call('SREM', RESTING, id) end
  end
  if stays and listed ~= '' then call('HSET', MARKS, id, class .. listed) else call('HDEL', MARKS, id) end
  if not stays then stock.remove({id}) end
end

-- Sets a group's mark on stored items, or with no `outcome` takes it off.
local function mark(group, ids, outcome)
  if outcome and outcome ~= KEPT and outcome ~= DEAD and #stock.groups() == 1
    and call('EXISTS', MARKS) == 0 then
    count('items', -#ids)
    count(outcome, #ids)
    return count('bytes', -stock.remove(ids))
  end
  for _, id in ipairs(ids) do
    local marks, class = marks_of(id)
    marks[group] = outcome
    reclassify(id, marks, class)
  end
end

-- Frees a stored item whatever its marks.
local function discard(id, outcome)
  local _, class = marks_of(id)
  tally(id, class, -1, true)
  count(class == 'items' and outcome or class, 1)
  read_ahead[id] = nil
  call('HDEL', MARKS, id)
  call('SREM', RESTING, id)
  stock.remove({id})
end

-- Those of the items that are stored, and that the group is not done with for good.
local function unsettled(group, ids)
  ids = stock.present(ids)
  if call('EXISTS', MARKS) == 0 then return ids end
  local found = {}
  for i, listed in ipairs(in_pieces('HMGET', MARKS, ids)) do
    local id = ids[i]
    read_ahead[id] = listed or 'items'
    if not string.find(read_ahead[id], ' ' .. group .. '=', 1, true) or marks_of(id)[group] == KEPT then
      found[#found + 1] = id
    end
  end
  return found
end
