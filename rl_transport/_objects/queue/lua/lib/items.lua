-- A queue as the shared modules see it. marks.lua and budget.lua say what each function must do.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Marks = require('delivery.marks')
local Pacing = require('delivery.pacing')
local Payloads = require('payload.payloads')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')
local M = ...

local groups_text, group_list
function M.groups()
  if groups_text ~= state.groups or not group_list then groups_text, group_list = state.groups, split(state.groups) end
  return group_list
end

function M.page() return Payloads.records_in_a_page() end
function M.ready(group) return recall('waiting ' .. group) end
function M.coming() return false end
function M.size(id) return Stream.size_of(id) end
-- Those that wait for a commit are stored too, and dead letters have a budget of their own.
function M.stored()
  if counter('kept_bytes') == 0 then return counter('items') end
  return counter('items') + math.max(0, call('SCARD', Marks.RETAINED) - call('ZCARD', DeadLetters.DEAD_LETTERS))
end
function M.present(ids) return Stream.stored_among(ids) end

-- How many items wait for the group that is furthest behind.
function M.depth()
  local depth = #M.groups() == 0 and counter('items') or 0
  for _, group in ipairs(M.groups()) do depth = math.max(depth, M.ready(group)) end
  return depth
end

function M.room()
  local room = (limit('max_items') or math.huge) - counter('items')
  return limit('max_waiting') and math.min(room, limit('max_waiting') - M.depth()) or room
end

function M.most_ready() return math.min(limit('max_items') or math.huge, limit('max_waiting') or math.huge) end
function M.leasing_makes_room() return limit('max_waiting') ~= nil end

function M.remove(ids)
  Stream.forget_due(ids)
  return Stream.remove(ids)
end

-- A range has never been delivered before, so with one group its items have neither marks nor attempts.
function M.is_done_with(group, range)
  range.bundles = state.groups == group and not state['suspects ' .. group] and Stream.intact(range.first, range.last)
  return range.bundles
end

function M.consume(range)
  count('items', range.first - range.last - 1)
  count('consumed', range.last - range.first + 1)
  count('bytes', -Stream.remove_range(range))
end

function M.close(group, ids, leased)
  if not leased then
    Groups.add_waiting(group, -Groups.leave_waiting(group, ids))
    if state.trainer == group then Stream.forget_due(ids) end
  end
  if call('EXISTS', Groups.attempts_hash(group)) == 0 then return end
  in_pieces('HDEL', Groups.attempts_hash(group), ids)
  Suspects.forget(group, ids)
end

function M.finishing(page, ids)
  if state['suspects ' .. page.group] then Suspects.put_one_on_trial(page.group) end
  return ids
end

function M.offer(group, ids, failed)
  local fates, raised = {again = {}, suspect = {}, spent = {}}, {}
  local attempts = in_pieces('HMGET', Groups.attempts_hash(group), ids)
  if not failed and state['suspects ' .. group] then Suspects.forget(group, ids) end
  for i, is_waiting in ipairs(in_pieces('ZMSCORE', Groups.waiting_set(group), ids)) do
    local id, attempt = ids[i], tonumber(attempts[i] or 1)
    if not is_waiting then
      local fate = failed == 'cut_short' and Suspects.verdict(group, id, attempt)
        or failed and attempt >= (limit('max_attempts') or math.huge) and 'spent' or 'again'
      if fate == 'suspect' then add_to(fates, fate, attempt + 1) end
      add_to(fates, fate, id)
      if failed then raised[#raised + 1], raised[#raised + 2] = id, attempt + 1 end
    end
  end
  in_pieces('HSET', Groups.attempts_hash(group), raised)
  Groups.wait_again(group, fates.again)
  Suspects.add(group, fates.suspect)
  DeadLetters.dead_letter(group, fates.spent)
  if #fates.spent > 0 then remember('spent ' .. group, recall('spent ' .. group) + #fates.spent) end
  if state.trainer == group then Pacing.note_taken(-#ids) end
end

function M.tell_of_spent(group)
  local spent = state['spent ' .. group]
  remember('spent ' .. group, nil)
  return spent
end

-- An item that only this reader cannot decode is set aside only if that pushes out no other.
function M.reject(group, id, outcome)
  if outcome == 'undecodable' and DeadLetters.has_too_many_letters(1, M.size(id)) then return false end
  if outcome == 'dropped_lost' then DeadLetters.drop(group, {id}, outcome) else DeadLetters.dead_letter(group, {id}) end
  return true
end
