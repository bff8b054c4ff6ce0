-- Publishers coming and going.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Launches = require('run.launches')
local Parts = require('episodes.parts')
local Seats = require('run.seats')
local M = ...

M.WORKERS = OBJECT .. 'workers' -- every worker index seen
M.AGENTS = OBJECT .. 'agents' -- every agent name seen since the last restart
-- Holds "seat <agent>" for each agent's publisher, `attempt`, which counts its restarts, and
-- `earlier`, the last bundle from before the latest of them.
function M.worker_key(worker) return OBJECT .. 'worker:' .. worker end

function M.is_from_before_restart(part)
  local earlier = call('HGET', M.worker_key(part.worker), 'earlier')
  return earlier and tonumber(string.match(part.bundle, '^%d+')) <= tonumber(string.match(earlier, '^%d+'))
end

-- Parts from before a worker's restart must not be completed by parts from after it.
local function give_up_parts(number, worker)
  Parts.remove_parts(number, worker, true, 'dropped_discarded')
  for _, agent in ipairs(call('SMEMBERS', M.AGENTS)) do call('HDEL', Parts.CURSORS, worker .. ' ' .. agent) end
end

-- When another agent is needed, episodes that were whole no longer are. This lists them as unfinished, and drops
-- the parts from before their worker's latest restart.
function M.find_unfinished_step(job)
  if Index.split_a_block() then return end
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', Index.SINGLES, math.ceil(Demand.numbers_in_a_page() / 2))
  for i = 1, #flat, 2 do
    local number, parts = flat[i], Parts.parts_of(flat[i + 1])
    for _, part in ipairs(Parts.whole(parts) and {} or parts) do
      call('SADD', Parts.unfinished(part.worker), number)
      if M.is_from_before_restart(part) then
        give_up_parts(number, part.worker)
        spend(2)
      end
    end
    spend(#parts)
  end
  return is_last
end

-- A whole episode has the agents that the fetcher named, or else all that have been seen.
function M.update_needed()
  local needed = state.named_agents
  if not needed or needed == '' then
    local seen = call('SMEMBERS', M.AGENTS)
    table.sort(seen)
    needed = table.concat(seen, ' ')
  end
  remember('needed', needed)
  local before, has_another = ' ' .. table.concat(Current.needed, ' ') .. ' ', false
  Current.needed = split(needed)
  for _, agent in ipairs(Current.needed) do
    has_another = has_another or not string.find(before, ' ' .. agent .. ' ', 1, true)
  end
  if has_another and counter('items') > 0 then Jobs.start_job('find_unfinished', M.find_unfinished_step, {}) end
end

function M.restart_step(job)
  local workers, is_last = Jobs.next_of_scan(job, 'SSCAN', M.WORKERS, PAGE / 2)
  spend(2 * #workers)
  for _, worker in ipairs(workers) do
    call('UNLINK', Parts.unfinished(worker))
    for _, agent in ipairs(M.open_agents(worker)) do call('SADD', M.AGENTS, agent) end
  end
  if not is_last then return end
  M.update_needed()
  Current.announce()
  wake('numbering')
  wake('data')
  return {'ok', Current.round}
end

-- After num_workers has changed, gives each wanted number that has not been claimed to its new owner.
function M.deal_again_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'ZSCAN', Demand.WANTED, PAGE)
  spend(#flat / 2)
  for i = 1, #flat, 2 do
    local score = tonumber(flat[i + 1])
    if score >= 0 or score == Demand.UNDEALT then Demand.offer(flat[i], Demand.pool_of(flat[i])) end
  end
  return is_last
end

function M.deal_again()
  remember('dealt_for', int(Current.num_workers))
  call('UNLINK', Parts.CURSORS, Demand.AWAITED)
  Jobs.start_job('deal_again', M.deal_again_step, {})
  wake('data')
  wake('numbering')
end

-- Counts a publisher's failure against the number that it was playing. After two failures the number is not handed out
-- again, since it may be what crashes the workers.
function M.note_failure(seat)
  local number, attempt = seat.playing, seat.worker .. '/' .. seat.attempt
  if not number or seat.round ~= Current.round or not call('ZSCORE', Demand.WANTED, number)
    or Parts.part_of(Parts.stored_parts(number), seat.worker, seat.agent) then return end
  local failures, last, notes = Demand.failures_of(number)
  if last == attempt then return end
  notes = notes .. 'worker ' .. seat.worker .. ' (' .. seat.state .. ')\n' .. seat.error
  call('HSET', Demand.FAILURES, number, int(failures + 1) .. ' ' .. attempt .. ' ' .. notes)
  remember('has_failures', 1) -- spares other runs a command at each episode
  if failures + 1 >= 2 then call('ZADD', Demand.WANTED, Demand.FAILED_TWICE, number) end
end

-- The agents of a worker that have an open publisher.
function M.open_agents(worker)
  local agents = {}
  for field, seat in pairs(hash(M.worker_key(worker))) do
    local agent = string.match(field, '^seat (.*)$')
    if agent and Seats.seat_field(seat, 'state') == 'open' then agents[#agents + 1] = agent end
  end
  return agents
end

-- Lets anyone play what a worker owns or has claimed.
function M.share_out_step(job)
  local numbers = Demand.wanted_with(Demand.claimed_by(job.worker))
  if #numbers == 0 then numbers = Demand.wanted_with(job.worker) end
  spend(#numbers)
  Demand.offer_to_anyone(numbers)
  return #numbers == 0
end

-- A worker has ended, so others may play its numbers. `failed_at` is 0 if it closed, which never hides a failure.
function M.vacate_worker(worker, failed_at)
  if tonumber(call('ZSCORE', Demand.VACANT, worker) or 0) <= tonumber(failed_at) then
    call('ZADD', Demand.VACANT, failed_at, worker)
  end
  Demand.vacancies[tonumber(worker)] = true
  Budget.unblock(worker)
  Jobs.start_job('share_out', M.share_out_step, {worker = worker})
end

-- Lets others play the numbers of the workers that `launch` has given up without their ever connecting. A role stands
-- for the workers if it has as many processes.
function M.vacate_lost_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', Launches.LOST, PAGE / 16)
  for i = 1, #flat, 2 do
    local worker = string.match(flat[i], '%d+$')
    if tonumber(flat[i + 1]) == Current.num_workers and not Demand.is_vacant(tonumber(worker))
      and #M.open_agents(worker) == 0 then M.vacate_worker(worker, int(now())) end
  end
  spend(#flat / 2)
  return is_last
end

-- Starts that job if the losses or the numbering have changed since the last one. Returns whether it has.
function M.vacate_lost_workers()
  local losses = (Launches.latest.losses or '') .. ' ' .. Current.numbering()
  if not Launches.latest.losses or state.losses == losses then return false end
  remember('losses', losses)
  Jobs.start_job('vacate_lost', M.vacate_lost_step, {})
  return true
end

function M.end_silence(id, seat)
  if call('HGET', Demand.SILENT, seat.worker) == id then call('HDEL', Demand.SILENT, seat.worker) end
  Demand.silences = {}
end

function M.give_up_unfinished_step(job)
  local number = call('SPOP', Parts.unfinished(job.worker))
  if not number then return true end
  give_up_parts(number, job.worker)
  spend(#Current.needed)
end

-- A worker has been restarted. Returns the number of its new attempt.
function M.start_attempt(worker)
  Jobs.start_job('give_up_unfinished', M.give_up_unfinished_step, {worker = worker})
  call('HSET', M.worker_key(worker), 'earlier', state.entry or 0)
  return int(call('HINCRBY', M.worker_key(worker), 'attempt', 1))
end
