-- What the scripts that all objects share need to know of an environment pool.

local Ending = require('delivery.ending')
local Ends = require('channel.ends')
local Jobs = require('run.jobs')
local Members = require('run.members')
local Roster = require('envs.roster')
local Seats = require('run.seats')
local Upgrading = require('envs.upgrading')
local M = ...

function M.modules_with_jobs() return {Roster, Upgrading} end

function M.upgrade(job) return Upgrading.upgrade_step(job) end

function M.on_left(id, seat)
  if seat.role == 'pool' then
    Ends.end_left(id)
    remember('former_pool', id)
    if seat.state == 'closed' and state.pool == id then
      Ending.finish(seat.ended)
      remember('pool', '')
      call('UNLINK', Roster.ROSTER) -- its servers are about to end, so the next pool must not count on them
    end
    return false
  end
  Ends.unlist(id)
  -- The server may have answered a pool that had left already.
  if state.former_pool then Ends.unlist(state.former_pool) end
  local job = Roster.job_for_server(id, seat)
  job.ending = seat.ended .. ' ' .. seat.state .. '\n' .. seat.error
  Jobs.start_job('note_departure', Roster.note_departure_step, job)
  return false
end

function M.on_silence(id, _, is_silent_now) Ends.note_silence(id, is_silent_now) end

function M.waits()
  local ids = state.pool and Roster.is_open(state.pool) and Seats.seat_field(state.pool, 'awaited')
  return ids and {{'for', 'reply', 'since', Seats.seat_field(state.pool, 'awaited_since'), 'ids', ids}} or {}
end

function M.on_open(seat, previous)
  if seat.role == 'server' then
    local job = Roster.job_for_server(ME, seat)
    job.returns = previous ~= ''
    Jobs.start_job('enlist', Roster.enlist_step, job)
    return job.is_refused and {'unseated'}
  end
  -- A newer pool takes over at once. One that was taken for dead comes back only if none has.
  local earlier = state.pool
  if earlier and Roster.is_open(earlier) then
    if previous ~= '' then return {'unseated'} end
    Members.end_seat(earlier, 'displaced', '', now())
    wake('servers')
  end
  -- Servers obey the pool with the highest term. It starts from the clock, so it also rises after a loss of data.
  seat.term = int(math.max(now(), recall('term') + 1))
  remember('term', seat.term)
  remember('pool', ME)
end
