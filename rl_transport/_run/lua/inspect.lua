-- Reads an object's counters and settings and, if asked, its seats. Needs no seat of its own.
-- ok <now> <counters> <settings> <seats, each as id, fields and its member's last heartbeat>
-- <what the object knows to be waited for, each as fields>

local seats, stats = {}, {}
if call('SISMEMBER', PREFIX .. 'objects', ARGV[1]) == 1 then
  allow_over_maxmemory()
  review()
  conclude({})
  counts, WAITED = {}, ''
  stats = call('HGETALL', OBJECT .. 'stats')
  for name, value in pairs(hooks.stats and hooks.stats() or {}) do
    stats[#stats + 1] = name
    stats[#stats + 1] = int(value)
  end
end
if with_seats == 1 then
  for i, seat in ipairs(call('SMEMBERS', OBJECT .. 'seats')) do
    local member = call('HMGET', PREFIX .. 'member:' .. member_of(seat), 'seen', 'timeout')
    seats[i] = {seat, call('HGETALL', PREFIX .. 'seat:' .. seat), member[1], member[2]}
  end
end
local waits = with_seats == 1 and hooks.waits and hooks.waits() or {}
return {'ok', int(now()), stats, call('HGETALL', OBJECT .. 'settings'), seats, waits}
