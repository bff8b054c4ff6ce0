-- What the scripts that all objects share need to know of episodes.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Freeing = require('episodes.freeing')
local Jobs = require('run.jobs')
local Members = require('run.members')
local Review = require('run.review')
local Seats = require('run.seats')
local Teams = require('delivery.teams')
local Upgrading = require('episodes.upgrading')
local Workers = require('episodes.workers')
local M = ...

function M.upgrade(job) return Upgrading.upgrade_step(job) end
function M.modules_with_jobs() return {Demand, Freeing, Workers} end

function M.on_review()
  if Current.num_workers and int(Current.num_workers) ~= state.dealt_for then Workers.deal_again() end
end

function M.on_configure() Current.announce() end

function M.stats()
  return {wanted = call('ZCARD', Demand.WANTED), blocked_workers = call('ZCARD', Budget.BLOCKED),
    awaited = call('ZCARD', Demand.AWAITED) - call('ZCOUNT', Demand.AWAITED, Demand.GIVEN_UP, Demand.GIVEN_UP),
    finished = Ending.is_finished() and 1 or 0}
end

-- The first awaited numbers, each with the worker that has claimed or owns it, and the blocked workers.
function M.waits()
  local waits = {}
  local owned = call('ZRANGEBYSCORE', Demand.AWAITED, 0, '+inf', 'LIMIT', 0, 1000)
  local unowned = call('ZRANGEBYSCORE', Demand.AWAITED, Demand.UNDEALT, Demand.UNDEALT, 'LIMIT', 0, 1000)
  for _, numbers in ipairs({owned, unowned}) do
    for _, number in ipairs(numbers) do
      local score = tonumber(call('ZSCORE', Demand.WANTED, number) or 0)
      local worker = score <= Demand.claimed_by(0) and Demand.claimed_by(score) or Demand.owner_of(number)
      waits[#waits + 1] = {'for', 'episode', 'number', number, 'worker', worker >= 0 and int(worker) or ''}
    end
  end
  local blocked = call('ZRANGE', Budget.BLOCKED, 0, PAGE)
  for _, worker in ipairs(blocked) do waits[#waits + 1] = {'for', 'room', 'worker', worker} end
  return waits
end

-- A worker that is only busy has not failed. But others may play its numbers until it is back.
function M.on_silence(id, seat, is_silent_now)
  if seat.role ~= 'publisher' then return end
  if not is_silent_now then return Workers.end_silence(id, seat) end
  if seat.guest then return seat.playing and Demand.give_back(seat.playing, seat.worker, seat.agent) end
  call('HSET', Demand.SILENT, seat.worker, id)
  Demand.silences = {}
  Jobs.start_job('share_out', Workers.share_out_step, {worker = seat.worker})
end

function M.undo_launch(job, is_earlier)
  if not job.has_begun then
    job.has_begun = true
    Ending.undo_launch(is_earlier)
    remember('closed_at', nil)
    call('UNLINK', Demand.FAILURES)
    call('ZUNIONSTORE', Demand.VACANT, 1, Demand.VACANT, 'WEIGHTS', 0) -- as if they had closed
  end
  local numbers = Demand.wanted_with(Demand.FAILED_TWICE)
  spend(#numbers)
  Demand.offer_to_anyone(numbers)
  return #numbers == 0
end

-- The publisher's seat is still there, unless another has taken its place.
function M.on_former_writer_failed(ending)
  local worker = Seats.seat_field(ending.detail, 'worker')
  if not worker or #Workers.open_agents(worker) > 0 then return end
  call('HSET', PREFIX .. 'seat:' .. ending.detail, 'state', ending.state, 'error', ending.error, 'ended', ending.ended)
  Workers.vacate_worker(worker, ending.ended)
end

-- A worker's last seat is kept, so that readers can tell how it ended.
function M.on_left(id, seat)
  if seat.role ~= 'publisher' then
    Teams.leave_teams(id, seat)
    call('UNLINK', Demand.AWAITED) -- any other waiting fetch will say so again
    return false
  end
  Workers.end_silence(id, seat)
  if seat.state ~= 'closed' and not seat.is_earlier then Workers.note_failure(seat) end
  if seat.guest then
    if seat.playing then Demand.give_back(seat.playing, seat.worker, seat.agent) end
    return false
  end
  call('SREM', Demand.HELPERS, seat.worker .. ' ' .. seat.agent)
  if seat.state == 'failed' or seat.state == 'dead' then
    Workers.vacate_worker(seat.worker, seat.ended)
  elseif seat.state == 'closed' and #Workers.open_agents(seat.worker) == 0 then
    Workers.vacate_worker(seat.worker, 0)
    remember('closed_at', seat.ended)
    Members.note_former_writer(member_of(id), id)
  else
    for _, number in ipairs(Demand.wanted_with(Demand.claimed_by(seat.worker))) do
      if seat.state == 'closed' then
        Demand.give_back(number, seat.worker, seat.agent)
      else
        Demand.offer(number, Demand.pool_of(number))
      end
    end
  end
  return true
end

function M.on_open(seat, previous, forked)
  if seat.role ~= 'publisher' then
    if previous == '' then remember('named_agents', seat.agents or '') end
    seat.round = Current.round
    return Workers.update_needed()
  end
  local key, field = Workers.worker_key(seat.worker), 'seat ' .. seat.agent
  local earlier = call('HGET', key, field)
  local is_held = earlier and Seats.seat_field(earlier, 'state') == 'open'
  seat.attempt = call('HGET', key, 'attempt') or '0'
  if is_held and previous ~= '' then
    -- Another handle has this worker's seat. A forked child works beside its parent, as a `guest`. A handle that comes
    -- back after it was taken for dead has been replaced, and is refused.
    if not (forked or seat.guest) then return {'unseated'} end
    seat.guest = '1'
    return
  end
  if earlier then
    if Members.end_seat(earlier, 'displaced', '', now()) then Review.catch_up() end
    if earlier ~= previous and Seats.seat_field(earlier, 'attempt') == seat.attempt then
      seat.attempt = Workers.start_attempt(seat.worker)
    end
    seat.last = Seats.seat_field(earlier, 'last') or nil
    Seats.forget_seat(earlier)
    Current.announce(seat.worker)
  end
  seat.guest = nil
  call('HSET', key, field, ME)
  call('ZREM', Demand.VACANT, seat.worker)
  call('SADD', Workers.WORKERS, seat.worker)
  call('SADD', Demand.HELPERS, seat.worker .. ' ' .. seat.agent)
  call('SADD', Workers.AGENTS, seat.agent)
  Workers.update_needed()
end
