-- Publishers coming and going, and the hooks that tie episodes into the common scripts.

local WORKERS = OBJECT .. 'workers' -- every worker index seen
local AGENTS = OBJECT .. 'agents' -- every agent name seen since the last restart
-- Holds "seat <agent>" for each agent's publisher, `attempt`, which counts its restarts, and
-- `earlier`, the last stream entry from before the latest of them.
local function worker_key(worker) return OBJECT .. 'worker:' .. worker end
local function seat_field(seat, field) return call('HGET', PREFIX .. 'seat:' .. seat, field) end

local function words(text)
  local list = {}
  for word in string.gmatch(text or '', '%S+') do list[#list + 1] = word end
  return list
end

-- Changes whenever numbers that were handed out earlier stop meaning what they meant.
local function numbering() return state.round .. '/' .. int(state.num_workers or 0) end

-- Parts from before a worker's restart must not be completed by parts from after it.
local function give_up_parts(number, worker)
  remove_parts(number, worker, true, 'dropped_discarded')
  for _, agent in ipairs(call('SMEMBERS', AGENTS)) do call('HDEL', CURSORS, worker .. ' ' .. agent) end
end

-- A whole episode has the agents that the fetcher named, or else all that have been seen.
local function settle_needed()
  local needed = call('HGET', STATE, 'named_agents')
  if not needed or needed == '' then
    local seen = call('SMEMBERS', AGENTS)
    table.sort(seen)
    needed = table.concat(seen, ' ')
  end
  call('HSET', STATE, 'needed', needed)
  local grew = #words(needed) > #state.needed
  state.needed = words(needed)
  for _, number in ipairs(grew and call('HKEYS', INDEX) or {}) do
    local parts = stored_parts(number)
    for _, part in ipairs(whole(parts) and {} or parts) do
      call('SADD', unfinished(part.worker), number)
      if call('XRANGE', stream(part.worker), part.entry,
        call('HGET', worker_key(part.worker), 'earlier') or '0-0', 'COUNT', 1)[1] then
        give_up_parts(number, part.worker)
      end
    end
  end
end

local function deal_again()
  call('HSET', STATE, 'dealt_for', int(state.num_workers))
  call('DEL', CURSORS, AWAITED)
  for _, numbers in ipairs({wanted_with(UNDEALT), call('ZRANGEBYSCORE', WANTED, 0, '+inf')}) do
    for _, number in ipairs(numbers) do offer(number, pool_of(number)) end
  end
  wake('data')
  wake('numbering')
end

function hooks.prepare()
  local stored = call('HMGET', STATE, 'round', 'needed', 'finished_at', 'short', 'dealt_for')
  local settings = call('HMGET', OBJECT .. 'settings', 'num_workers', 'max_bytes')
  state.round, state.needed = stored[1] or '0', words(stored[2])
  state.finished_at, state.short = tonumber(stored[3] or ''), tonumber(stored[4] or '')
  state.num_workers, state.max_bytes = tonumber(settings[1] or ''), tonumber(settings[2] or '')
  if state.num_workers and settings[1] ~= stored[5] then deal_again() end
end

function hooks.conclude()
  for worker, entries in pairs(unlinked) do in_pieces('XDEL', stream(worker), entries) end
  for topic in pairs(announcements) do wake(topic) end
  unlinked, announcements = {}, {}
end

function hooks.on_configure() announce() end

function hooks.stats()
  return {wanted = call('ZCARD', WANTED), blocked_workers = call('ZCARD', BLOCKED),
    awaited = call('ZCARD', AWAITED) - call('ZCOUNT', AWAITED, GIVEN_UP, GIVEN_UP),
    finished = state.finished_at and 1 or 0}
end

-- The first awaited numbers, each with the worker that has claimed or owns it, and the blocked workers.
function hooks.waits()
  local waits = {}
  local owned = call('ZRANGEBYSCORE', AWAITED, 0, '+inf', 'LIMIT', 0, 1000)
  for _, numbers in ipairs({owned, call('ZRANGEBYSCORE', AWAITED, UNDEALT, UNDEALT, 'LIMIT', 0, 1000)}) do
    for _, number in ipairs(numbers) do
      local score = tonumber(call('ZSCORE', WANTED, number) or 0)
      local worker = score <= claimed_by(0) and claimed_by(score) or owner_of(number)
      waits[#waits + 1] = {'for', 'episode', 'number', number, 'worker', worker >= 0 and int(worker) or ''}
    end
  end
  for _, worker in ipairs(call('ZRANGE', BLOCKED, 0, -1)) do waits[#waits + 1] = {'for', 'room', 'worker', worker} end
  return waits
end

-- For status: when the caller's present episode began, and a moving average of how long one takes.
local function note_progress(last, taken)
  local seat = PREFIX .. 'seat:' .. ME
  local before = call('HMGET', seat, 'began', 'opened', 'usual')
  local took = math.max(0, now() - tonumber(before[1] or before[2])) / taken
  call('HSET', seat, 'last', last, 'began', int(now()), 'usual', int((3 * (before[3] or took) + took) / 4))
end

-- A number that has brought down two attempts is not handed to a third.
local function blame(seat)
  local number, culprit = seat.playing, seat.worker .. '/' .. seat.attempt
  if not number or seat.round ~= state.round or not call('ZSCORE', WANTED, number)
    or part_of(stored_parts(number), seat.worker, seat.agent) then return end
  local failures, last, notes = string.match(call('HGET', FAILURES, number) or '0 - ', '^(%d+) (%S+) (.*)$')
  if last == culprit then return end
  notes = notes .. 'worker ' .. seat.worker .. ' (' .. seat.state .. ')\n' .. seat.error
  call('HSET', FAILURES, number, int(failures + 1) .. ' ' .. culprit .. ' ' .. notes)
  if failures + 1 >= 2 then call('ZADD', WANTED, FAILED_TWICE, number) end
end

local function has_open_seat(worker)
  for field, seat in pairs(hash(worker_key(worker))) do
    if string.match(field, '^seat ') and seat_field(seat, 'state') == 'open' then return true end
  end
  return false
end

local function vacate_worker(worker, failed_at)
  if tonumber(call('ZSCORE', VACANT, worker) or 0) <= tonumber(failed_at) then
    call('ZADD', VACANT, failed_at, worker)
  end
  vacancies[tonumber(worker)] = true
  call('ZREM', BLOCKED, worker)
  for _, score in ipairs({worker, claimed_by(worker)}) do
    for _, number in ipairs(wanted_with(score)) do offer(number, ANYONE) end
  end
end

-- A worker's last seat is kept, so that readers can tell how it ended.
function hooks.on_left(id, seat)
  if seat.role ~= 'publisher' then
    leave_teams(id, seat)
    call('DEL', AWAITED) -- any other waiting fetch will say so again
    return false
  end
  if seat.state ~= 'closed' then blame(seat) end
  if seat.guest then
    if seat.playing then give_back(seat.playing, seat.worker, seat.agent) end
    return false
  end
  call('SREM', HELPERS, seat.worker .. ' ' .. seat.agent)
  if seat.state == 'failed' or seat.state == 'dead' then
    vacate_worker(seat.worker, seat.ended)
  elseif seat.state == 'closed' and not has_open_seat(seat.worker) then
    vacate_worker(seat.worker, 0)
    call('HSET', STATE, 'closed_at', seat.ended)
  else
    for _, number in ipairs(wanted_with(claimed_by(seat.worker))) do
      if seat.state == 'closed' then
        give_back(number, seat.worker, seat.agent)
      else
        offer(number, pool_of(number))
      end
    end
  end
  return true
end

local function start_attempt(worker)
  for _, number in ipairs(call('SMEMBERS', unfinished(worker))) do give_up_parts(number, worker) end
  local last = call('XREVRANGE', stream(worker), '+', '-', 'COUNT', 1)[1]
  if last then call('HSET', worker_key(worker), 'earlier', last[1]) end
  return int(call('HINCRBY', worker_key(worker), 'attempt', 1))
end

function hooks.on_open(seat, previous, forked)
  if seat.role ~= 'publisher' then
    if previous == '' then call('HSET', STATE, 'named_agents', seat.agents or '') end
    return settle_needed()
  end
  local key, field = worker_key(seat.worker), 'seat ' .. seat.agent
  local holder = call('HGET', key, field)
  local is_held = holder and seat_field(holder, 'state') == 'open'
  seat.attempt = call('HGET', key, 'attempt') or '0'
  if is_held and previous ~= '' then
    -- A forked child works beside its parent. One that was taken for dead has been replaced.
    if not (forked or seat.guest) then return {'unseated'} end
    seat.guest = '1'
    return
  end
  if holder then
    if end_seat(holder, 'displaced', '', now()) then review() end
    if holder ~= previous and seat_field(holder, 'attempt') == seat.attempt then
      seat.attempt = start_attempt(seat.worker)
    end
    seat.last = seat_field(holder, 'last') or nil
    forget_seat(holder)
    announce(seat.worker)
  end
  seat.guest = nil
  call('HSET', key, field, ME)
  call('ZREM', VACANT, seat.worker)
  call('SADD', WORKERS, seat.worker)
  call('SADD', HELPERS, seat.worker .. ' ' .. seat.agent)
  call('SADD', AGENTS, seat.agent)
  settle_needed()
end
