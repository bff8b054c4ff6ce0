-- What is wanted, who may play it, and who is waiting.

-- number -> a score that says who may play it: its owner's index, or one of the values below
local WANTED = OBJECT .. 'wanted'
local ANYONE, UNDEALT, FAILED_TWICE = -1, -2, -3
local function claimed_by(worker) return -10 - tonumber(worker) end
-- The wanted numbers that a fetch waits for -> their owner; GIVEN_UP once it has stopped waiting.
local AWAITED = OBJECT .. 'awaited'
local GIVEN_UP = -1
local FAILURES = OBJECT .. 'failures' -- number -> "count culprit notes"
local VACANT = OBJECT .. 'vacant' -- ended worker -> when it failed, or 0 if it closed
local HELPERS = OBJECT .. 'helpers' -- "worker agent" of publishers that may take over numbers
local BLOCKED = OBJECT .. 'blocked' -- worker -> the size that it waits to store

-- The request channel has a topic for each worker and one for all.
local announcements = {}
local function announce(worker)
  announcements[worker and tonumber(worker) >= 0 and 'requests:' .. int(tonumber(worker)) or 'requests'] = true
end

local vacancies = {}
local function is_vacant(worker)
  if vacancies[worker] == nil then vacancies[worker] = call('ZSCORE', VACANT, int(worker)) ~= false end
  return vacancies[worker]
end

local function owner_of(number)
  return state.num_workers and tonumber(number) % state.num_workers or UNDEALT
end

local function pool_of(number)
  local owner = owner_of(number)
  return owner >= 0 and is_vacant(owner) and ANYONE or owner
end

local function offer(number, pool)
  call('ZADD', WANTED, pool, number)
  announce(pool)
end

local function wanted_with(score) return call('ZRANGEBYSCORE', WANTED, score, score) end

-- Records the numbers that are not wanted yet. Returns the score of each.
local function want(numbers)
  local scores, additions = in_pieces('ZMSCORE', WANTED, numbers), {}
  for i, number in ipairs(numbers) do
    if not scores[i] then
      scores[i] = pool_of(number)
      additions[#additions + 1] = int(scores[i])
      additions[#additions + 1] = number
      announce(scores[i])
    end
    scores[i] = tonumber(scores[i])
  end
  in_pieces('ZADD', WANTED, additions)
  return scores
end

-- Those of the numbers that are neither stored whole nor freed.
local function lacking(numbers)
  local found = {}
  for i, listed in ipairs(in_pieces('HMGET', INDEX, numbers)) do
    if not (listed and whole(parts_of(listed))) and not freed_until(tonumber(numbers[i])) then
      found[#found + 1] = numbers[i]
    end
  end
  return found
end

local function unwant(numbers)
  if call('EXISTS', WANTED) == 0 then return end
  in_pieces('ZREM', WANTED, numbers)
  in_pieces('ZREM', AWAITED, numbers)
  in_pieces('HDEL', FAILURES, numbers)
end

-- Ends a worker's claim, unless this agent has done its share.
local function give_back(number, worker, agent)
  if tonumber(call('ZSCORE', WANTED, number) or 0) == claimed_by(worker)
    and not part_of(stored_parts(number), worker, agent) then
    offer(number, pool_of(number))
  end
end

-- Whether a waiting fetch depends on this worker getting past its present store.
local function owes(worker, helps)
  if call('ZCOUNT', AWAITED, worker, worker) > 0 then return true end
  for _, pool in ipairs({claimed_by(worker), helps and ANYONE or nil}) do
    for _, number in ipairs(call('ZRANGEBYSCORE', WANTED, pool, pool, 'LIMIT', 0, 1000)) do
      if tonumber(call('ZSCORE', AWAITED, number) or GIVEN_UP) ~= GIVEN_UP then return true end
    end
  end
  return false
end

-- Wakes as many blocked workers as there is room for.
local function make_room()
  local blocked = call('ZRANGE', BLOCKED, 0, 999, 'WITHSCORES')
  local room = #blocked > 0 and state.max_bytes - counter('bytes')
  for i = 1, #blocked, 2 do
    room = room - tonumber(blocked[i + 1])
    if room < 0 then break end
    call('ZREM', BLOCKED, blocked[i])
    announce(blocked[i])
  end
end

local function is_finished(opened) return state.finished_at and state.finished_at >= opened end
