-- Pacing. The trainer is the group that reads with a version. It takes `per_version` items at each,
-- and an item of version w must be taken by w + max_lag.

local Jobs = require('run.jobs')
local Stream = require('queue.stream')
local M = ...

M.RESERVED = OBJECT .. 'reserved' -- "seat slot" -> the version that is being played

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

-- Notes the version with which the trainer reads. `state.used` counts the items that it has taken at that version.
function M.follow_trainer(group, version)
  remember('trainer', group)
  local has_moved = tonumber(state.version or '') ~= version
  if not has_moved and tonumber(state.newest or version) <= version then return end
  remember('version', version)
  if has_moved then remember('used', 0) end
  remember('newest', nil)
  wake('pace')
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
