-- Pacing. The trainer is the group that reads with a version. It takes `per_version` items at each,
-- and an item of version w must be taken by w + max_lag.

local Jobs = require('run.jobs')
local Presence = require('run.presence')
local Seats = require('run.seats')
local Stream = require('queue.stream')
local M = ...

M.RESERVED = OBJECT .. 'reserved' -- "seat slot" -> the version that is being played
local ABANDONED = '1e18' -- in place of the version, once the trainer has abandoned those weights
M.ANY_VERSION = '(' .. ABANDONED

-- How many items up to a version are waiting or reserved, and how many of those are only reserved.
function M.outstanding(version)
  local reserved = call('ZCOUNT', M.RESERVED, '-inf', version)
  return call('ZCOUNT', Stream.DUE, '-inf', version) + reserved, reserved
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

-- Notes the version with which the trainer reads. `state.used` counts the items that it has taken at that version.
-- Returns whether the trainer has gone back: it reads with a lower version than before, or is a new handle that has not
-- got as far as the workers. It then has abandoned the versions above `gone_back_to`, up to `gone_back_from`, and will
-- use their numbers again. `gone_back_after` is the last item from before that.
function M.follow_trainer(group, version, opened)
  local before = tonumber(state.version or version)
  local highest = math.max(before, tonumber(state.newest or before))
  local has_gone_back = version < (opened > tonumber(state.read_at or opened) and highest or before)
  if has_gone_back then
    remember('gone_back_to', version)
    remember('gone_back_from', highest)
    remember('gone_back_after', recall('last'))
  end
  remember('trainer', group)
  remember('trainer_seat', ME)
  remember('read_at', now())
  local has_moved = tonumber(state.version or '') ~= version or has_gone_back
  if has_moved or highest > version then
    remember('version', version)
    if has_moved then remember('used', 0) end
    remember('newest', nil)
    wake('pace')
  end
  return has_gone_back
end

-- Marks one page of the reservations that are being played with abandoned weights. Returns whether none are left.
function M.abandon_reservations()
  local scored, lowest = {}, '(' .. state.gone_back_to
  for i, name in ipairs(call('ZRANGEBYSCORE', M.RESERVED, lowest, M.ANY_VERSION, 'LIMIT', 0, PAGE)) do
    scored[2 * i - 1], scored[2 * i] = ABANDONED, name
  end
  in_pieces('ZADD', M.RESERVED, scored)
  spend(#scored / 2)
  return #scored == 0
end

function M.is_abandoned_item(id, version)
  return state.gone_back_to and version > recall('gone_back_to') and tonumber(id) <= recall('gone_back_after')
end

-- Whether a worker's version is an abandoned one that the trainer has not reached again. It may have published one more
-- than it has read with.
function M.is_abandoned_version(version)
  return state.gone_back_to and version and version > recall('version') + 1 and version <= recall('gone_back_from')
end

function M.is_abandoned_put(version, reservation)
  return state.gone_back_to and (M.is_abandoned_version(tonumber(version))
    or tonumber(call('ZSCORE', M.RESERVED, reservation) or 0) == tonumber(ABANDONED))
end

function M.cancel(reservation)
  if call('ZREM', M.RESERVED, reservation) == 0 then return end
  wake('pace')
  wake('data')
end

function M.cancel_reservations_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'ZSCAN', M.RESERVED, PAGE)
  local own = {}
  for i = 1, #flat, 2 do own[#own + 1] = string.match(flat[i], '^%S+') == job.seat and flat[i] or nil end
  spend(#flat / 2)
  if #own > 0 then
    M.cancel(table.remove(own))
    in_pieces('ZREM', M.RESERVED, own)
  end
  return is_last
end

function M.cancel_reservations(id, seat)
  if seat.reserves then Jobs.start_job('cancel_reservations', M.cancel_reservations_step, {seat = id}) end
end
