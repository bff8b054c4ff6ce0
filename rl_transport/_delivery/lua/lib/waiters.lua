-- Waking the readers and writers of an object with leases, once there is enough for them.

local Budget = require('delivery.budget')
local Ending = require('delivery.ending')
local Items = require('kind.items')
local M = ...

local arrivals = {} -- the groups that have more items waiting than before

-- The group's readers will be woken when so many items wait for it.
function M.wake_at(group, items)
  remember('wake_at ' .. group, math.min(items, tonumber(state['wake_at ' .. group] or items)))
end

function M.wake_if_enough(group)
  local wanted = state['wake_at ' .. group]
  if wanted and (Ending.is_finished() or Items.ready(group) >= wanted + 0) then
    remember('wake_at ' .. group, nil)
    wake('data:' .. group)
  end
end

function M.wake_waiters()
  for group in pairs(arrivals) do M.wake_if_enough(group) end
  arrivals = {}
  local has_freed, has_leased = (counts.items or 0) < 0 or (counts.bytes or 0) < 0, (counts.in_flight or 0) > 0
  if has_freed or (has_leased and Items.leasing_makes_room and Items.leasing_makes_room()) then
    Budget.make_room()
  end
end

-- Freeing or leasing items may make room.
function M.note_change()
  at_end.wake_ups = M.wake_waiters -- not in common scripts
end

function M.note_arrival(group) arrivals[group], at_end.wake_ups = true, M.wake_waiters end
