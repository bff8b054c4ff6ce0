-- What each group has done with each item. An item is freed when all groups are done with it.
--
-- The object's own module `items` provides:
--   groups()                      the groups' names
--   present(ids), size(id)        those that are stored; the bytes of one
--   remove(ids)                   deletes items, and returns their bytes
--   ready(group), coming(group)   how many items wait; whether more will without a new item
--   most_ready()                  how many items its limits could ever let wait
--   page()                        how many items one script may handle
--   offer(group, ids, failed)     lets leased items wait again
--   close(group, ids, leased)     the group will not be given these again
--   reject(group, id, outcome)    an item cannot be read; returns false if it must stay as it is
-- It may also provide:
--   is_done_with(group, range)    whether acknowledging a range of items only frees them; needed if it leases ranges
--   consume(range)                frees such a range
--   finishing(page, ids)          those of the acknowledged items that the group is really done with
--   trim(page)                    is called before a page is acknowledged with the action "trim"
--   will_free_room()              whether room will come although no reader takes anything
--   suppliers(group)              the `supplies` function for Writers.failures_since
--   stranded_by(group, opened)    the note of a failure after which some items can never reach the group, or nil
--   may_return(group)             whether items that the group is done with may yet come back to it
--   note_end(group)               a reader is being told that the group has finished
--   tell_of_spent(group)          how many items have run out of attempts since a reader was last told, or nil
--   lease_timeout(group)          the seconds for which a lease lasts, or nil
--   has_lease_timeout()           whether any group has one; needed beside lease_timeout
--   leasing_makes_room()          whether blocked writers may go on once items are leased
-- If it books neighbouring items as one span, marks are kept under the first of them. `size` and `remove` then get
-- those first ids, as `discard` must. It provides:
--   spans_of(ids)                 the spans that have just these items, which it cuts out where necessary
--   span_of(id), width(span)      an item's span; how many items a span has

local Items = require('kind.items')
local Waiters = require('delivery.waiters')
local M = ...

-- id -> "class group=mark ...", for the items that have a mark and are still stored. A mark is "consumed", KEPT (until
-- a named reader commits), DEAD (a dead letter) or a reason for dropping. The class is the counter that the item is in.
M.MARKS = OBJECT .. 'marks'
-- Items that every group has marked, and that stay stored only for a KEPT or DEAD mark.
M.RETAINED = OBJECT .. 'resting' -- the stored format fixes this name
M.KEPT, M.DEAD = 'kept', 'dropped_dead_lettered'

function M.spend_on(items) spend(items * PAGE / Items.page()) end

function M.has_group(name)
  for _, group in ipairs(Items.groups()) do
    if group == name then return true end
  end
  return false
end

function M.parse_marks(text)
  local class, listed = string.match(text or 'items', '^(%S+)(.*)$')
  local marks = {}
  for group, mark in string.gmatch(listed, ' ([^=]+)=(%S+)') do marks[group] = mark end
  return marks, class
end

local function width(id) return Items.width and Items.width(id) or 1 end

-- For a span that has been cut off another.
function M.copy(from, to)
  local text = call('HGET', M.MARKS, from)
  if not text then return end
  call('HSET', M.MARKS, to, text)
  if call('SISMEMBER', M.RETAINED, from) == 1 then call('SADD', M.RETAINED, to) end
end

local function tally(id, class, sign, stored)
  count(class, sign * width(id))
  if not stored then return end
  local bytes = sign * Items.size(id)
  if class ~= M.DEAD then count('bytes', bytes) end
  if class ~= 'items' then count(class == M.DEAD and 'dead_letter_bytes' or 'kept_bytes', bytes) end
end

-- Works out an item's new class, its new marks, and whether it stays stored, once `group` has the mark `outcome`.
local function with_mark(text, group, outcome)
  local marks, before = M.parse_marks(text)
  if group then marks[group] = outcome end
  local class, stays, listed = 'consumed', false, ''
  for _, each in ipairs(Items.groups()) do
    local mark = marks[each]
    if mark then listed = listed .. ' ' .. each .. '=' .. mark end
    stays = stays or not mark or mark == M.KEPT or mark == M.DEAD
    if not mark then
      class = 'items'
    elseif class ~= 'items' and class ~= M.DEAD and mark ~= M.KEPT and mark ~= 'consumed' then
      class = mark
    end
  end
  if #Items.groups() == 0 then class, stays = 'items', true end
  return {before = before, class = class, stays = stays, text = stays and listed ~= '' and class .. listed}
end

-- Sets a group's mark on stored items or, without `outcome`, removes it. Each item then moves to the counter that its
-- marks call for, and is freed if all groups are done with it. Without `group`, no mark changes but that still happens.
function M.mark(group, ids, outcome)
  Waiters.note_change()
  if outcome and outcome ~= M.KEPT and outcome ~= M.DEAD and #Items.groups() == 1
    and call('EXISTS', M.MARKS) == 0 then
    count('items', -#ids)
    count(outcome, #ids)
    return count('bytes', -Items.remove(Items.spans_of and Items.spans_of(ids) or ids))
  end
  ids = (Items.spans_of or Items.present)(ids)
  local changes, stored, unmarked, retained, active, done = {}, {}, {}, {}, {}, {}
  for i, text in ipairs(in_pieces('HMGET', M.MARKS, ids)) do
    local id, change = ids[i], changes[text] or with_mark(text, group, outcome) -- most items are alike
    changes[text] = change
    if change.class ~= change.before or not change.stays then
      tally(id, change.before, -1, true)
      tally(id, change.class, 1, change.stays)
      if change.stays and change.class ~= 'items' then
        retained[#retained + 1] = id
      elseif change.before ~= 'items' then
        active[#active + 1] = id
      end
    end
    if change.text then stored[#stored + 1], stored[#stored + 2] = id, change.text end
    if text and not change.text then unmarked[#unmarked + 1] = id end
    if not change.stays then done[#done + 1] = id end
  end
  in_pieces('HSET', M.MARKS, stored)
  in_pieces('HDEL', M.MARKS, unmarked)
  in_pieces('SADD', M.RETAINED, retained)
  in_pieces('SREM', M.RETAINED, active)
  Items.remove(done)
end

-- Frees stored items whatever their marks.
function M.discard(ids, outcome)
  Waiters.note_change()
  for i, text in ipairs(in_pieces('HMGET', M.MARKS, ids)) do
    local class = string.match(text or 'items', '^%S+')
    tally(ids[i], class, -1, true)
    count(class == 'items' and outcome or class, width(ids[i]))
  end
  in_pieces('HDEL', M.MARKS, ids)
  in_pieces('SREM', M.RETAINED, ids)
  Items.remove(ids)
end

-- Those of the items that are stored, and that the group is not done with for good.
function M.still_open(group, ids)
  ids = Items.present(ids)
  if call('EXISTS', M.MARKS) == 0 then return ids end
  local found, is_open, marked = {}, {[false] = true}, Items.span_of and {} or ids
  for i = 1, Items.span_of and #ids or 0 do marked[i] = Items.span_of(ids[i]) end
  for i, text in ipairs(in_pieces('HMGET', M.MARKS, marked)) do
    if is_open[text] == nil then is_open[text] = (M.parse_marks(text)[group] or M.KEPT) == M.KEPT end
    if is_open[text] then found[#found + 1] = ids[i] end
  end
  return found
end
