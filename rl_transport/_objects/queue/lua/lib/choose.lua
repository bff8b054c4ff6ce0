-- Which items a read of a queue gets. taking.lua says what each function must do.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Marks = require('delivery.marks')
local Pacing = require('delivery.pacing')
local Reservations = require('queue.reservations')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')
local M = ...

-- A take's options are the trainer's version, and the lowest version that it accepts. With pacing, that is by default
-- the lowest that max_lag allows.
local VERSION, MIN_VERSION = 1, 2

function M.admit(job)
  Groups.add_group(job.group)
  job.is_paced = job.options[VERSION] ~= '' and Pacing.is_paced() ~= nil
  if not job.is_paced then return end
  local is_afresh
  job.has_gone_back, is_afresh = Pacing.follow_trainer(job.group, tonumber(job.options[VERSION]), tonumber(job.opened))
  if job.has_gone_back then remember('gone_back_after', recall('last')) end
  if is_afresh then remember('abandoned_until', recall('earlier_last')) end
  if job.options[MIN_VERSION] == '' then job.options[MIN_VERSION] = int(job.options[VERSION] - limit('max_lag')) end
end

-- Drops those of the items that are stale, and returns how many are left.
local function keep_fresh(job, ids)
  local min_version, stale = tonumber(job.options[MIN_VERSION]), {}
  for _, id in ipairs(min_version and Items.present(ids) or {}) do
    local version = Stream.version_of(id)
    if version and (version < min_version or (job.is_paced and Reservations.is_abandoned_item(id, version))) then
      stale[#stale + 1] = id
    end
  end
  Marks.spend_on(#ids / 2 + #stale)
  if #stale == 0 then return #ids end
  DeadLetters.drop(job.group, stale, 'dropped_stale')
  if job.is_paced then wake('pace') end
  return #ids - #stale
end

-- Drops the stale ones among one page of the most urgent items, which are those with the oldest versions. An item that
-- is listed as due may no longer be waiting, and is then taken off that list.
local function check_due(job, most)
  local ids, listed = {}, call('ZRANGE', Pacing.DUE, job.urgent, job.urgent + most - 1)
  for _, padded in ipairs(listed) do
    local id = int(tonumber(padded))
    local behind = math.min(tonumber(id) - recall('pulled ' .. job.group), Items.page())
    if behind > 0 then -- the cursor is moved up to the item, by at most a few pages in one script
      if work_left <= -PAGE then return end
      Groups.enter_waiting(job.group, Groups.pull(job.group, behind, tonumber(id)))
      Marks.spend_on(behind)
      if tonumber(id) > recall('pulled ' .. job.group) then return end
    end
    local is_waiting = call('ZSCORE', Groups.waiting_set(job.group), id)
    if is_waiting then ids[#ids + 1] = id else call('ZREM', Pacing.DUE, padded) end
  end
  spend((#listed - #ids) / 2)
  job.urgent = job.urgent + keep_fresh(job, ids)
  job.is_due_checked = #listed < most
end

-- Does one page of dropping the stale items that the take would get. Returns whether it is done.
local function drop_stale(job)
  local need = job.most * job.ranks
  job.urgent, job.fresh = job.urgent or 0, job.fresh or 0
  -- After the trainer has gone back, all abandoned rollouts go at once, since they take up the room for new ones.
  if job.has_gone_back and not Reservations.abandon_reservations('(' .. state.gone_back_to) then return false end
  local unchecked = job.has_gone_back and math.huge or need - job.urgent
  if job.is_paced and not job.is_due_checked and unchecked > 0 then
    check_due(job, math.min(Items.page(), unchecked))
    return false
  end
  if job.options[MIN_VERSION] == '' or job.urgent >= need then return true end
  local most = math.min(Items.page(), need - job.fresh)
  local ids = Groups.oldest_waiting(job.group, most, job.after)
  job.after, job.fresh = ids[#ids], job.fresh + keep_fresh(job, ids)
  return #ids < most or job.fresh >= need
end

function M.prepare(job)
  if not drop_stale(job) then return false end
  if not state['suspects ' .. job.group] then return true end
  local missing = job.most * job.ranks - (Items.ready(job.group) - Suspects.number(job.group))
  if missing <= 0 then return true end
  Marks.spend_on(#Suspects.readmit(job.group, math.min(missing, Items.page())))
  job.after, job.fresh = nil, 0 -- they may be stale
  return false
end

function M.has_plenty(job) return not job.is_paced and Items.ready(job.group) >= job.most * job.ranks end

function M.plan(job)
  local each = math.min(job.most, math.floor(Items.ready(job.group) / job.ranks))
  local version = job.is_paced and not job.closing and tonumber(job.options[VERSION])
  if each < (job.closing and 1 or job.least) then
    return nil, version and Pacing.is_overdrawn(job.least * job.ranks, version) and 'overdrawn' or nil
  end
  if not version then return each * job.ranks end
  if not Pacing.crowds_out_reservation(each * job.ranks, version) then return each * job.ranks end
end

-- Takes the most urgent items first, and then the oldest. Each rank gets a consecutive part of them.
function M.pick(job)
  local group, most, ids = job.group, math.min(Items.page(), job.units - job.dealt), {}
  local range = not job.team and not Pacing.is_paced() and Groups.next_range(group, most)
  if range then
    Groups.pull_range(group, range)
    return {range}, most
  end
  local urgent = job.is_paced and call('ZRANGE', Pacing.DUE, 0, most - 1) or {}
  if #urgent > 0 then
    local oldest_on_time = int(job.options[VERSION] - limit('max_lag'))
    count('late', math.min(most, call('ZCOUNT', Pacing.DUE, '-inf', '(' .. oldest_on_time)))
  end
  for i, padded in ipairs(urgent) do ids[i] = int(tonumber(padded)) end
  Groups.leave_waiting(group, ids)
  local returned = #ids < most and call('ZPOPMIN', Groups.waiting_set(group), most - #ids) or {}
  for i = 1, #returned, 2 do ids[#ids + 1] = returned[i] end
  for _, id in ipairs(#ids < most and Groups.pull(group, most - #ids) or {}) do ids[#ids + 1] = id end
  Groups.add_waiting(group, -most)
  if state.trainer == group then
    Stream.forget_due(ids)
    Pacing.note_taken(#ids)
  end
  if #ids < most then -- entries have been deleted from outside
    remember('waiting ' .. group, 0)
    return Items.offer(group, ids, false)
  end
  if job.ranks == 1 then return {ids}, most end
  local shares = {}
  for i, id in ipairs(ids) do add_to(shares, math.floor((job.dealt + i - 1) / (job.units / job.ranks)) + 1, id) end
  return shares, most
end

function M.notes() end

-- The picks, and the items' attempts, or nothing if all are at their first.
function M.deliver(group, ids)
  if ids.last then return {Stream.picks_in(ids), ''} end
  local key = Groups.attempts_hash(group)
  local attempts = call('EXISTS', key) == 1 and in_pieces('HMGET', key, ids) or {}
  for i, attempt in ipairs(attempts) do attempts[i] = attempt or 1 end
  return {Stream.picks_of(ids), table.concat(attempts, ' ')}
end
