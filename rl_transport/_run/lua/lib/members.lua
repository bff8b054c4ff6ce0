-- How members and their seats end.

local Jobs = require('run.jobs')
local Launches = require('run.launches')
local Presence = require('run.presence')
local Seats = require('run.seats')
local M = ...

local KEPT_ENDED, KEPT_WRITTEN_TO = 500, 64
-- An open connection shows that a process is running. But a host that is cut off from the network also leaves its
-- connections open, so they count as proof for this many heartbeat timeouts only.
local TIMEOUTS_WHILE_CONNECTED = 10

-- A hash that says when a member should next check which processes of this host have ended. The set under ":members"
-- has the host's members that can be checked, because they hold a kernel lock.
function M.watch_key(member) return PREFIX .. 'watch:' .. Presence.host_of(member) end

-- Returns false if the seat had already ended.
function M.end_seat(seat, state, message, at)
  local member = PREFIX .. 'member:' .. member_of(seat)
  if call('SREM', member .. ':seats', seat) + call('SREM', member .. ':ending', seat) == 0 then
    return false
  end
  local key = PREFIX .. 'seat:' .. seat
  local object = PREFIX .. call('HGET', key, 'object')
  call('HSET', key, 'state', state, 'error', message, 'ended', int(at))
  note_time()
  Seats.set_reading(object, seat, false)
  spend(1)
  call('RPUSH', object .. 'left', seat)
  call('SPUBLISH', object .. 'data', '')
  return true
end

-- Members that have ended with more seats than one script can end, each with the time of that.
local ENDING = PREFIX .. 'ending'

local function end_seats(member, at)
  local key = PREFIX .. 'member:' .. member
  local how = call('HMGET', key, 'state', 'error')
  local seats = call('SRANDMEMBER', key .. ':ending', PAGE)
  for _, seat in ipairs(seats) do M.end_seat(seat, how[1] or 'dead', how[2] or '', at) end
  if #seats == PAGE then call('HSET', ENDING, member, int(at)) else call('HDEL', ENDING, member) end
end

-- Ends one more page of such a member's seats. Returns whether there was anything to do.
function M.continue_ending()
  local member = call('HRANDFIELD', ENDING)
  if member then end_seats(member, tonumber(call('HGET', ENDING, member))) end
  return member
end

-- How a process has failed, for the message of a reader's error.
function M.failure_note(member, ending)
  local process = call('HMGET', PREFIX .. 'member:' .. member, 'pid', 'host', 'role')
  local role = string.gsub(process[3] or '', '%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end)
  return (role ~= '' and role .. ', ' or '') .. 'process ' .. (process[1] or '?') .. ' on ' .. (process[2] or '?')
    .. ' (' .. ending.state .. ')\n' .. ending.error
end

-- The objects that a member has written to through handles that have closed: scope -> what the kind wants to know.
local function written_to(member) return PREFIX .. 'member:' .. member .. ':written_to' end

-- A writer's handle has closed. If its process fails later, the object's hook `on_former_writer_failed` is told.
function M.note_former_writer(member, detail)
  if not Presence.is_alive(member) then return end
  local key = written_to(member)
  if call('HLEN', key) >= KEPT_WRITTEN_TO then call('HDEL', key, call('HRANDFIELD', key)) end
  call('HSET', key, SCOPE, detail)
end

local function tell_of_failure(member, state, message, at)
  for scope, detail in pairs(hash(written_to(member))) do
    Jobs.leave_job(scope, {name = 'former_writer_failed', member = member, detail = detail, state = state,
      error = message, ended = int(at)})
  end
end

local function leave_launch(member, state)
  call('SREM', Launches.TRAINERS, member)
  if Launches.latest.owner ~= member then return end
  Launches.latest.ended, Launches.latest.last_seen = state, call('HGET', PREFIX .. 'member:' .. member, 'seen')
  call('HSET', Launches.LAUNCH, 'ended', state, 'last_seen', Launches.latest.last_seen)
end

-- Leaving the alive set is the fence: no script acts for this member afterwards.
function M.end_member(member, state, message, at)
  if call('ZREM', Presence.ALIVE, member) == 0 then return end
  local key = PREFIX .. 'member:' .. member
  call('SREM', Presence.host_key(member), member)
  call('SREM', M.watch_key(member) .. ':members', member)
  if call('EXISTS', M.watch_key(member) .. ':members') == 0 then call('DEL', M.watch_key(member)) end
  call('HSET', key, 'state', state, 'error', message)
  if state ~= 'dead' then call('HSET', key, 'seen', int(at)) end
  leave_launch(member, state)
  spend(6)
  if call('EXISTS', key .. ':seats') == 1 then
    call('RENAME', key .. ':seats', key .. ':ending')
    end_seats(member, at)
  end
  for _, input in ipairs(call('SMEMBERS', key .. ':inputs')) do call('UNLINK', input) end
  call('UNLINK', key .. ':inputs', key .. ':freed', key .. ':moves', key .. ':questions', key .. ':answers')
  if state == 'closed' then
    call('DEL', key .. ':lanes')
  else -- it may have left chunks and files behind, and may yet repeat its last call
    call('HINCRBY', RUN, 'deaths', 1)
    call('HINCRBY', RUN, 'news', 1)
    tell_of_failure(member, state, message, at)
  end
  call('UNLINK', written_to(member))
  if call('RPUSH', PREFIX .. 'ended', member) > KEPT_ENDED then
    local oldest = PREFIX .. 'member:' .. call('LPOP', PREFIX .. 'ended')
    local seen = tonumber(call('HGET', oldest, 'seen') or 0)
    call('HSET', RUN, 'forgotten', int(math.max(seen, tonumber(call('HGET', RUN, 'forgotten') or 0))))
    call('DEL', oldest, oldest .. ':lanes')
  end
end

-- Silence is measured on the run's own clock, which moves only as far as a caller can vouch that
-- the server was up.
function M.advance_clock(credit)
  local stored = call('HMGET', RUN, 'clock', 'clock_at')
  local gap = math.max(0, now() - tonumber(stored[2]))
  local clock = tonumber(stored[1]) + math.min(gap, credit)
  call('HSET', RUN, 'clock', int(clock), 'clock_at', int(now()))
  note_time()
  return clock
end

-- Tells each object in which the member has a seat that the member has fallen silent, or has come back.
function M.tell_of_silence(member)
  for _, seat in ipairs(call('SMEMBERS', PREFIX .. 'member:' .. member .. ':seats')) do
    local object = PREFIX .. call('HGET', PREFIX .. 'seat:' .. seat, 'object')
    call('SADD', object .. 'silences', seat)
    call('SPUBLISH', object .. 'data', '')
    spend(1)
  end
end

-- Whether a member that has missed its heartbeat is only busy or paused.
local function is_running(member, silence, timeout)
  local watch = M.watch_key(member)
  -- A neighbour has checked this host's processes since the silence began, and would have reported this one's end.
  if now() < tonumber(call('HGET', watch, 'next') or 0) + 5000000
    and silence > now() - tonumber(call('HGET', watch, 'next')) + 400000
    and call('SISMEMBER', watch .. ':members', member) == 1 then return true end
  return silence < TIMEOUTS_WHILE_CONNECTED * timeout and Presence.is_connected(member)
end

-- A member that has missed its heartbeat is dead, unless it is running. Then it only loses its leases.
function M.reap(clock)
  for _, member in ipairs(call('ZRANGEBYSCORE', Presence.ALIVE, '-inf', int(clock), 'LIMIT', 0, 200)) do
    if work_left <= 0 then return end
    local key = PREFIX .. 'member:' .. member
    local known = call('HMGET', key, 'seen', 'timeout')
    local seen, timeout = tonumber(known[1]), tonumber(known[2])
    if is_running(member, now() - seen, timeout) then
      call('HSET', key, 'silent', 1)
      call('ZADD', Presence.ALIVE, int(clock + math.max(1000000, timeout / 10)), member)
      M.tell_of_silence(member)
    else
      -- A member that was silent was running until now. Its death is dated now, so that readers which opened during the
      -- silence are told of it too.
      M.end_member(member, 'dead', '', Presence.is_silent(member) and now() or math.min(now(), seen + timeout))
    end
  end
end
