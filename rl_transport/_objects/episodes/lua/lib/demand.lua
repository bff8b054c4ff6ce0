-- What is wanted, who may play it, and who is waiting.

local Current = require('episodes.current')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local M = ...

-- number -> a score that says who may play it: its owner's index, or one of the values below. UNDEALT means that it has
-- no owner yet, because no publisher has given num_workers. claimed_by also turns such a score back into the worker.
M.WANTED = OBJECT .. 'wanted'
M.ANYONE, M.UNDEALT, M.FAILED_TWICE = -1, -2, -3
function M.claimed_by(worker) return -10 - tonumber(worker) end
-- The wanted numbers that a fetch waits for -> their owner; GIVEN_UP once it has stopped waiting.
M.AWAITED = OBJECT .. 'awaited'
M.GIVEN_UP = -1
M.FAILURES = OBJECT .. 'failures' -- number -> "count worker/attempt notes", naming the latest to fail
M.VACANT = OBJECT .. 'vacant' -- ended worker -> when it failed, or 0 if it closed
M.SILENT = OBJECT .. 'silent' -- worker -> its seat whose process runs but sends no heartbeats
M.HELPERS = OBJECT .. 'helpers' -- "worker agent" of publishers that may take over numbers

function M.note_helper() call('SADD', M.HELPERS, args.worker .. ' ' .. args.agent) end

M.vacancies = {}
function M.is_vacant(worker)
  if M.vacancies[worker] == nil then M.vacancies[worker] = call('ZSCORE', M.VACANT, int(worker)) ~= false end
  return M.vacancies[worker]
end

-- Returns how many attempts at a number have failed, the latest of them as "worker/attempt", and their notes.
function M.failures_of(number)
  local failures, latest, notes = string.match(call('HGET', M.FAILURES, number) or '0 - ', '^(%d+) (%S+) (.*)$')
  return tonumber(failures), latest, notes
end

function M.owner_of(number)
  return Current.num_workers and tonumber(number) % Current.num_workers or M.UNDEALT
end

M.silences = {}
-- Who may play a number that nobody has claimed: its owner or, if that has ended or is silent, anyone.
function M.pool_of(number)
  local owner = M.owner_of(number)
  if owner < 0 then return owner end
  if M.silences[owner] == nil then M.silences[owner] = call('HEXISTS', M.SILENT, int(owner)) == 1 end
  return (M.silences[owner] or M.is_vacant(owner)) and M.ANYONE or owner
end

function M.offer(number, pool)
  call('ZADD', M.WANTED, pool, number)
  Current.announce(pool)
end

function M.offer_to_anyone(numbers)
  local scored = {}
  for i, number in ipairs(numbers) do scored[2 * i - 1], scored[2 * i] = M.ANYONE, number end
  in_pieces('ZADD', M.WANTED, scored)
  if #numbers > 0 then Current.announce() end
end

function M.wanted_with(score) return call('ZRANGEBYSCORE', M.WANTED, score, score, 'LIMIT', 0, PAGE) end

-- How many numbers one script may handle. Each has a part for every agent.
function M.numbers_in_a_page() return math.ceil(PAGE / math.max(1, #Current.needed)) end

-- Records the numbers that are not wanted yet. Returns the score of each.
function M.want(numbers)
  local scores, additions = in_pieces('ZMSCORE', M.WANTED, numbers), {}
  for i, number in ipairs(numbers) do
    if not scores[i] then
      scores[i] = M.pool_of(number)
      additions[#additions + 1] = int(scores[i])
      additions[#additions + 1] = number
      Current.announce(scores[i])
    end
    scores[i] = tonumber(scores[i])
  end
  in_pieces('ZADD', M.WANTED, additions)
  return scores
end

-- Those of the numbers that are neither stored whole nor freed.
function M.lacking(numbers)
  local found = {}
  for i, listed in ipairs(Index.listed(numbers)) do
    if not (listed and Parts.whole(Parts.parts_of(listed))) and not Ranges.freed_until(tonumber(numbers[i])) then
      found[#found + 1] = numbers[i]
    end
  end
  return found
end

-- Asking spares a range from listing its numbers.
function M.has_wanted() return call('EXISTS', M.WANTED) == 1 end

-- Returns how many of the numbers a fetch has awaited.
function M.unwant(numbers)
  if #numbers == 0 or in_pieces('ZREM', M.WANTED, numbers) == 0 then return 0 end
  if state.has_failures then in_pieces('HDEL', M.FAILURES, numbers) end
  return in_pieces('ZREM', M.AWAITED, numbers)
end

-- These episodes have become whole. `state.short` is how many more awaited ones must before a waiting fetch can return.
function M.note_arrivals(numbers)
  local arrived = M.unwant(numbers)
  if arrived > 0 and state.short then
    remember('short', arrived < recall('short') and recall('short') - arrived or nil)
    if not state.short then wake('data') end
  end
end

function M.note_arrivals_between(first, last, stride)
  if M.has_wanted() then M.note_arrivals(Index.numbers(first, last, stride)) end
end

-- Ends a worker's claim on a number, unless this agent has already stored its part.
function M.give_back(number, worker, agent)
  if tonumber(call('ZSCORE', M.WANTED, number) or 0) == M.claimed_by(worker)
    and not Parts.part_of(Parts.stored_parts(number), worker, agent) then
    M.offer(number, M.pool_of(number))
  end
end

-- Whether a waiting fetch needs an episode that this worker has yet to play. The worker must then not be blocked by the
-- budget, or the two would wait for each other. `helps` says that it also plays numbers that are offered to anyone.
function M.owes(worker, helps)
  if call('ZCOUNT', M.AWAITED, worker, worker) > 0 then return true end
  for _, pool in ipairs({M.claimed_by(worker), helps and M.ANYONE or nil}) do
    for _, number in ipairs(call('ZRANGEBYSCORE', M.WANTED, pool, pool, 'LIMIT', 0, 1000)) do
      if tonumber(call('ZSCORE', M.AWAITED, number) or M.GIVEN_UP) ~= M.GIVEN_UP then return true end
    end
  end
  return false
end

function M.request_step(job)
  local listed, is_last = Jobs.next_input(job, M.numbers_in_a_page())
  local numbers = M.lacking(listed)
  spend(#listed * math.max(1, #Current.needed))
  if job.again then
    in_pieces('HDEL', M.FAILURES, numbers)
    M.offer_to_anyone(numbers)
  else
    M.want(numbers)
  end
  return is_last and {'ok'}
end
