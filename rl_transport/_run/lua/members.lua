-- How members and their seats end.

local KEPT_ENDED = 500

-- A seat is one handle's place in an object. Returns false if it had already ended.
local function end_seat(seat, state, message, at)
  if call('SREM', PREFIX .. 'member:' .. member_of(seat) .. ':seats', seat) == 0 then
    return false
  end
  local key = PREFIX .. 'seat:' .. seat
  local object = PREFIX .. call('HGET', key, 'object')
  call('HSET', key, 'state', state, 'error', message, 'ended', int(at))
  if call('SREM', object .. 'readers', seat) == 1 then
    call('HINCRBY', object .. 'state', 'audience', 1)
  end
  call('RPUSH', object .. 'left', seat)
  call('SPUBLISH', object .. 'data', '')
  return true
end

-- Leaving the alive set is the fence: no script acts for this member afterwards.
local function end_member(member, state, message, at)
  if call('ZREM', ALIVE, member) == 0 then return end
  local key = PREFIX .. 'member:' .. member
  call('SREM', PREFIX .. 'host:' .. string.sub(member, 1, 8), member)
  call('HSET', key, 'state', state, 'error', message)
  for _, seat in ipairs(call('SMEMBERS', key .. ':seats')) do
    end_seat(seat, state, message, at)
  end
  call('DEL', key .. ':freed', key .. ':moves', key .. ':questions', key .. ':answers')
  if state == 'closed' then
    call('DEL', key .. ':lanes')
  else -- it may have left chunks and files behind, and may yet repeat its last call
    call('HINCRBY', RUN, 'deaths', 1)
    call('HINCRBY', RUN, 'news', 1)
  end
  if call('RPUSH', PREFIX .. 'ended', member) > KEPT_ENDED then
    local oldest = PREFIX .. 'member:' .. call('LPOP', PREFIX .. 'ended')
    local seen = tonumber(call('HGET', oldest, 'seen') or 0)
    call('HSET', RUN, 'forgotten', int(math.max(seen, tonumber(call('HGET', RUN, 'forgotten') or 0))))
    call('DEL', oldest, oldest .. ':lanes')
  end
end

-- Silence is measured on the run's own clock, which moves only as far as a caller can vouch that
-- the server was up. Then those who have been silent for too long are declared dead.
local function advance_clock(credit)
  local stored = call('HMGET', RUN, 'clock', 'clock_at')
  local gap = math.max(0, now() - tonumber(stored[2]))
  local clock = tonumber(stored[1]) + math.min(gap, credit)
  call('HSET', RUN, 'clock', int(clock), 'clock_at', int(now()))
  return clock
end

local function reap(clock)
  for _, member in ipairs(call('ZRANGEBYSCORE', ALIVE, '-inf', int(clock), 'LIMIT', 0, 500)) do
    local known = call('HMGET', PREFIX .. 'member:' .. member, 'seen', 'timeout')
    end_member(member, 'dead', '', math.min(now(), tonumber(known[1]) + tonumber(known[2])))
  end
end
