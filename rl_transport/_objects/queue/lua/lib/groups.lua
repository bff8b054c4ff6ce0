-- What each group has yet to read. A group has a cursor, `pulled`, and all items after that wait for
-- it. So do the items in its `waiting` set: those that came back, or that the cursor has passed
-- without leasing them. Any other item is leased, unless it is a suspect or the group has put a mark on it.

local Items = require('queue.items')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Pacing = require('delivery.pacing')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')
local Waiters = require('delivery.waiters')
local M = ...

function M.waiting_set(group) return OBJECT .. 'waiting:' .. group end -- id -> id
function M.attempts_hash(group) return OBJECT .. 'attempts:' .. group end -- id -> its attempt, from 2 on

function M.add_waiting(group, amount) remember('waiting ' .. group, recall('waiting ' .. group) + amount) end

function M.enter_waiting(group, ids)
  local scored = {}
  for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = id, id end
  in_pieces('ZADD', M.waiting_set(group), scored)
end

-- Moves the cursor over the next items, and returns them. The caller leases them or lets them wait.
function M.pull(group, most, last)
  local ids, reached = Stream.following(recall('pulled ' .. group), most, last)
  remember('pulled ' .. group, reached)
  return ids
end

-- The next items as a range, if they are all stored and none waits before them.
function M.next_range(group, most)
  local pulled = recall('pulled ' .. group)
  local bundles = recall('waiting ' .. group) == recall('last') - pulled and Stream.intact(pulled + 1, pulled + most)
  return bundles and {first = pulled + 1, last = pulled + most, bundles = bundles}
end

function M.pull_range(group, range)
  remember('pulled ' .. group, range.last)
  M.add_waiting(group, range.first - range.last - 1)
end

function M.pull_until(group, id)
  local behind = id - recall('pulled ' .. group)
  if behind > 0 then M.enter_waiting(group, M.pull(group, behind, tonumber(id))) end
end

-- The oldest items that wait for a group, from after the id `after` on.
function M.oldest_waiting(group, most, after)
  if after then M.pull_until(group, after) end
  local ids = call('ZRANGEBYSCORE', M.waiting_set(group), '(' .. (after or 0), '+inf', 'LIMIT', 0, most)
  local pulled = #ids < most and M.pull(group, most - #ids) or {}
  M.enter_waiting(group, pulled)
  for _, id in ipairs(pulled) do ids[#ids + 1] = id end
  return ids
end

-- Takes items out of the waiting set. Returns how many were in it.
function M.leave_waiting(group, ids)
  local highest = 0
  for _, id in ipairs(ids) do highest = math.max(highest, tonumber(id)) end
  M.pull_until(group, highest)
  return #ids > 0 and in_pieces('ZREM', M.waiting_set(group), ids) or 0
end

function M.wait_again(group, ids)
  M.enter_waiting(group, ids)
  M.add_waiting(group, #ids)
  Waiters.note_arrival(group)
  local due = {}
  for _, id in ipairs(state.trainer == group and Pacing.is_paced() and ids or {}) do
    if Stream.version_of(id) then due[#due + 1], due[#due + 2] = int(Stream.version_of(id)), pad(id) end
  end
  in_pieces('ZADD', Pacing.DUE, due)
end

-- A new group has yet to read the items in Marks.RETAINED, so they count as ordinary items again. A stored job names
-- its step, which is why this one keeps the older word.
function M.wake_resting_step()
  local ids = call('SPOP', Marks.RETAINED, PAGE)
  spend(#ids)
  Marks.mark(nil, ids)
  return #ids < PAGE
end

function M.add_group(group)
  if state['waiting ' .. group] then return end
  remember('groups', table.concat(split((state.groups or '') .. ' ' .. group), ' '))
  remember('waiting ' .. group, counter('items') + call('SCARD', Marks.RETAINED))
  remember('pulled ' .. group, (Stream.following(0, 1)[1] or recall('last') + 1) - 1)
  Jobs.start_job('wake_resting', M.wake_resting_step, {})
end

function M.remove_group_step(job)
  local group, others = job.group, {}
  call('UNLINK', M.waiting_set(group), M.attempts_hash(group))
  Suspects.forget_all(group)
  for _, each in ipairs(Items.groups()) do others[#others + 1] = each ~= group and each or nil end
  remember('groups', table.concat(others, ' '))
  for _, field in ipairs({'waiting ', 'pulled ', 'leased ', 'wake_at ', 'spent '}) do remember(field .. group, nil) end
  if state.trainer == group then remember('trainer', nil) end
  return true
end

function M.reclassify_all_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', Marks.MARKS, PAGE)
  local ids = {}
  for i = 1, #flat, 2 do ids[#ids + 1] = flat[i] end
  spend(#ids)
  Marks.mark(nil, ids)
  return is_last and {'ok'}
end
