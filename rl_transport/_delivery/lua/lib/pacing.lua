-- Pacing. The trainer is the group that reads with a version. It takes `per_version` items at each, and an item of
-- version w must be taken by w + max_lag. A table counts each group of rows as one item.
--
-- The object lists its items in two sets, by version and under names of its own choice.

local Presence = require('run.presence')
local Seats = require('run.seats')
local M = ...

M.RESERVED = OBJECT .. 'reserved' -- those that have been admitted, and are still being played
M.DUE = OBJECT .. 'due' -- those that wait for the trainer
M.ABANDONED = '1e18' -- in place of the version, once the trainer has abandoned those weights
M.ANY_VERSION = '(' .. M.ABANDONED

function M.is_paced() return limit('max_lag') and limit('per_version') end

function M.conflict(value)
  return (not value('max_lag')) ~= (not value('per_version')) and 'pacing needs both max_lag and per_version'
end

-- Where workers are admitted by a read, `state.generator` is the group that they read as.
function M.wake_workers() wake(state.generator and 'data:' .. state.generator or 'pace') end

-- How many items up to a version are waiting or reserved, and how many of those are only reserved.
function M.outstanding(version)
  local reserved = call('ZCOUNT', M.RESERVED, '-inf', version)
  return call('ZCOUNT', M.DUE, '-inf', version) + reserved, reserved
end

-- How many more items the trainer takes before those of `version` are too late.
function M.capacity(version, current)
  local used = current == tonumber(state.version or '') and recall('used') or 0
  return (version + limit('max_lag') - current + 1) * limit('per_version') - used
end

-- Whether taking `total` items now would leave the trainer no room to take a reserved rollout before it is too old.
function M.crowds_out_reservation(total, current)
  local oldest = tonumber(call('ZRANGE', M.RESERVED, 0, 0, 'WITHSCORES')[2] or '')
  for version = math.max(oldest or current, current - limit('max_lag') - 1), current - 1 do
    local due, reserved = M.outstanding(int(version))
    local later = total - math.min(total, due - reserved) -- the most urgent are taken first
    if reserved > 0 and later > 0 and due + later > M.capacity(version, current) then return true end
  end
end

-- Whether the handle that has read with a version last is gone. The next may come back with older weights.
function M.has_trainer_left()
  local seat = state.trainer_seat
  return seat and (Seats.seat_field(seat, 'state') ~= 'open' or Presence.is_connected(member_of(seat)) == false)
end

-- Until the new launch's trainer has read, `state.earlier_version` is the highest that the earlier launch has reached.
function M.note_launch() remember('earlier_version', math.max(recall('version'), recall('newest'))) end

-- Whether a new launch's trainer has not resumed from the earlier launch's weights. It starts where an earlier trainer
-- started, or has only counted on from the last version. Either way, equal or close numbers say nothing of the weights.
local function starts_afresh(version)
  local earlier = tonumber(state.earlier_version or '')
  local is_afresh = earlier and (not state.version or version <= recall('first_version') or version > earlier)
  if is_afresh or not state.version then remember('first_version', version) end
  remember('earlier_version', nil)
  return is_afresh
end

-- Notes the version with which the trainer reads. `state.used` counts the items that it has taken at that version.
-- Returns whether the trainer has gone back: it reads with a lower version than before, or is a new handle that has not
-- got as far as the workers. It then has abandoned the versions above `gone_back_to`, up to `gone_back_from`, and will
-- use their numbers again. There follows whether it has abandoned all the weights of earlier launches.
function M.follow_trainer(group, version, opened)
  local before = tonumber(state.version or version)
  local highest = math.max(before, tonumber(state.newest or before))
  local is_afresh = starts_afresh(version)
  local has_gone_back = is_afresh or version < (opened > tonumber(state.read_at or opened) and highest or before)
  if has_gone_back then
    remember('gone_back_to', version)
    remember('gone_back_from', highest)
  end
  remember('trainer', group)
  remember('trainer_seat', ME)
  remember('read_at', now())
  local has_moved = tonumber(state.version or '') ~= version or has_gone_back
  if has_moved or highest > version then
    remember('version', version)
    if has_moved then remember('used', 0) end
    remember('newest', nil)
    M.wake_workers()
  end
  return has_gone_back, is_afresh
end

-- Whether a worker's version is an abandoned one that the trainer has not reached again. It may have published one more
-- than it has read with.
function M.is_abandoned_version(version)
  return state.gone_back_to and version and version > recall('version') + 1 and version <= recall('gone_back_from')
end

-- How many rollouts of `version` can be admitted, so that the trainer can take both them and all the items that they
-- delay before they are too old. There follow the newest version known, and whether the caller's is outdated: older
-- than that, or abandoned.
function M.room_for(version)
  if M.is_abandoned_version(version) then return 0, tonumber(state.version), true end
  -- Weights that a worker has seen exist, even if the trainer has not read with their version yet.
  local current = math.max(version, tonumber(state.newest or version), tonumber(state.version or version))
  if current > tonumber(state.newest or current - 1) then
    remember('newest', current)
    M.wake_workers()
  end
  -- A trainer that resumes from a checkpoint publishes older weights before it reads, and may wait for their rollouts.
  local latest, room = M.ANY_VERSION, math.huge
  if version < current and M.has_trainer_left() then current, latest = version, int(version) end
  for each = version, current do
    room = math.min(room, M.capacity(each, current) - M.outstanding(each == current and latest or int(each)))
    if room <= 0 then break end
  end
  return math.max(0, room), current, version < current
end

-- Whether the trainer asks for more than will ever be admitted at its version, so that waiting would be a deadlock.
function M.is_overdrawn(least, version)
  return least > math.max(M.capacity(version, version), (M.outstanding(M.ANY_VERSION)))
end

-- The trainer has taken so many more items or, if that is negative, given them back.
function M.note_taken(items) remember('used', math.max(0, recall('used') + items)) end

function M.clear()
  call('UNLINK', M.DUE, M.RESERVED)
  for _, field in ipairs({'version', 'newest', 'used', 'gone_back_to', 'earlier_version'}) do remember(field, nil) end
  M.wake_workers()
end
