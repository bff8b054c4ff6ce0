-- A paced queue's slots, and the rollouts that its trainer has abandoned. A reservation is named "seat slot", and an
-- item that is due by its padded id.

local Jobs = require('run.jobs')
local Pacing = require('delivery.pacing')
local M = ...

-- Marks one page of the reservations from version `lowest` up as abandoned. Returns whether none are left.
function M.abandon_reservations(lowest)
  local scored = {}
  for i, name in ipairs(call('ZRANGEBYSCORE', Pacing.RESERVED, lowest, Pacing.ANY_VERSION, 'LIMIT', 0, PAGE)) do
    scored[2 * i - 1], scored[2 * i] = Pacing.ABANDONED, name
  end
  in_pieces('ZADD', Pacing.RESERVED, scored)
  spend(#scored / 2)
  return #scored == 0
end

-- What is being played as a launch begins will come after `state.earlier_last`, where it would pass for that launch's.
function M.note_launch()
  if not M.abandon_reservations('-inf') then return false end
  Pacing.note_launch()
  remember('earlier_last', recall('last'))
  return true
end

-- `state.gone_back_after` is the last item from before the trainer went back, and `state.abandoned_until` the last from
-- before a launch that started afresh.
function M.is_abandoned_item(id, version)
  return tonumber(id) <= recall('abandoned_until')
    or state.gone_back_to and version > recall('gone_back_to') and tonumber(id) <= recall('gone_back_after')
end

function M.is_abandoned_put(version, reservation)
  return Pacing.is_abandoned_version(tonumber(version))
    or tonumber(call('ZSCORE', Pacing.RESERVED, reservation) or 0) == tonumber(Pacing.ABANDONED)
end

function M.cancel(reservation)
  if call('ZREM', Pacing.RESERVED, reservation) == 0 then return end
  wake('pace')
  wake('data')
end

function M.cancel_reservations_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'ZSCAN', Pacing.RESERVED, PAGE)
  local own = {}
  for i = 1, #flat, 2 do own[#own + 1] = string.match(flat[i], '^%S+') == job.seat and flat[i] or nil end
  spend(#flat / 2)
  if #own > 0 then
    M.cancel(table.remove(own))
    in_pieces('ZREM', Pacing.RESERVED, own)
  end
  return is_last
end

function M.cancel_reservations(id, seat)
  if seat.reserves then Jobs.start_job('cancel_reservations', M.cancel_reservations_step, {seat = id}) end
end
