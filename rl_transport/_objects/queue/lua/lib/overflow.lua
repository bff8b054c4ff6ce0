-- How `drop_oldest` makes room.

local Budget = require('delivery.budget')
local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Marks = require('delivery.marks')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')
local M = ...

local MOST_BUSY = 4096 -- after passing so many leased items, the search gives up and the new item is dropped

-- The next waiting items after `after`, in order, at least `most` unless that is all. Also returns
-- the id up to which it has looked, or nil at the end.
local function oldest_of_all(after, most)
  local lists, horizon = {}, math.huge
  for i, group in ipairs(Items.groups()) do lists[i] = Groups.oldest_waiting(group, most, after) end
  if #lists == 0 then lists[1] = Stream.following(tonumber(after or 0), most) end
  for _, list in ipairs(lists) do horizon = math.min(horizon, tonumber(list[most] or horizon)) end
  local ids, seen = {}, {}
  for _, list in ipairs(lists) do
    for _, id in ipairs(list) do
      if not seen[id] and tonumber(id) <= horizon then ids[#ids + 1], seen[id] = id, true end
    end
  end
  if #lists > 1 then table.sort(ids, function(a, b) return tonumber(a) < tonumber(b) end) end
  return ids, horizon < math.huge and int(horizon) or nil
end

-- Like oldest_of_all, but without the items that some group holds or keeps. Also counts those.
local function oldest_idle(after, most)
  local ids, horizon = oldest_of_all(after, most)
  spend(1 + #ids / 2)
  if #Items.groups() < 2 or #ids == 0 then return Items.present(ids), horizon, 0 end
  local marks, is_busy, idle = in_pieces('HMGET', Marks.MARKS, ids), {}, {}
  for _, group in ipairs(Items.groups()) do
    spend(2 + #ids / 4)
    for i, is_waiting in ipairs(in_pieces('ZMSCORE', Groups.waiting_set(group), ids)) do
      local is_passed = not is_waiting and tonumber(ids[i]) <= recall('pulled ' .. group)
      is_busy[i] = is_busy[i] or (is_passed and (Marks.parse_marks(marks[i])[group] or Marks.KEPT) == Marks.KEPT)
    end
  end
  for i, id in ipairs(ids) do idle[#idle + 1] = not is_busy[i] and id or nil end
  return Items.present(idle), horizon, #ids - #idle
end

local function push_out(victims)
  DeadLetters.note_drops(victims, 'dropped_overflow')
  Marks.spend_on(#victims * math.max(1, #Items.groups()) + 1)
  if #Items.groups() == 0 then return Marks.discard(victims, 'dropped_overflow') end
  for _, group in ipairs(Items.groups()) do
    local ids = Marks.still_open(group, victims)
    Items.close(group, ids, false)
    Marks.mark(group, ids, 'dropped_overflow')
  end
end

-- Does one page of making room for `search.size` bytes. It first only counts what it could push out, so that nothing is
-- dropped for an item that cannot fit anyway. Returns true or false once it is known whether the item fits.
--
-- `found` and `gained` are the items and bytes counted between the ids `start` and `after`. `is_proved` says that they
-- were enough, and that the search is going over them again to push them out. `busy` counts the items that readers
-- hold.
local function continue_search(search)
  local items, bytes, stored = Budget.room()
  local wanted = search.items or 1
  if Budget.has_room(wanted, search.size) then return true end
  for _, group in ipairs(Items.groups()) do -- suspects are among the oldest, and the search must see them
    if Suspects.number(group) > 0 then return Marks.spend_on(#Suspects.readmit(group, Items.page())) end
  end
  search.most = math.min(search.most * 8, math.ceil(Items.page() / math.max(1, #Items.groups())))
  local ids, horizon, busy = oldest_idle(search.after, math.ceil(search.most))
  local victims, is_enough = {}, false
  for _, id in ipairs(ids) do
    search.gained = search.gained + Budget.cost(Items.size(id), stored - search.found)
    victims[#victims + 1], search.found = id, search.found + 1
    is_enough = items + search.found >= wanted
      and bytes + search.gained >= search.size + Budget.bookkeeping(stored - search.found, wanted - 1)
    if is_enough then break end
  end
  search.busy = search.busy + busy
  if search.is_proved or (is_enough and search.found == #victims) then
    -- It looks again afterwards, as `max_waiting` may bind a group that the victims had left.
    push_out(victims)
    search.pushed, search.start = search.pushed + #victims, victims[#victims] or horizon
    search.after, search.found, search.gained = search.start, 0, 0
    search.is_proved = search.is_proved and not is_enough
    if #victims == 0 and not horizon then return false end
  elseif is_enough then
    search.after, search.found, search.gained, search.is_proved = search.start, 0, 0, true
  elseif not horizon or search.busy >= MOST_BUSY then
    return false
  else
    search.after = horizon
    if search.found == 0 then search.start = horizon end
  end
end

-- Makes room for a bundle of `size` bytes, as far as this script gets. Returns whether it fits, or nil if that is not
-- known yet, and how many items have been pushed out for it. An unfinished search is stored with the job, as `job.way`.
local start -- the earlier entries of this call have found nothing to push out up to this id
function M.make_room_for(job, items, size)
  local search = job.way or {items = items, size = size, most = items / 8, found = 0, gained = 0, busy = 0, pushed = 0,
    start = start, after = start}
  local fits
  while fits == nil and work_left > 0 do fits = continue_search(search) end
  job.way, start = fits == nil and search or nil, search.start
  return fits, search.pushed
end
