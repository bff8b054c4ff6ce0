-- Takes note of the pool's counters, and of the environments that it has `awaited` for `age` microseconds. rest() has
-- the name and the total of each counter, so a repeat adds nothing. The reply has the roster's version, and some of the
-- servers that send no heartbeats.

local Ends = require('channel.ends')
local Seats = require('run.seats')

local seat = PREFIX .. 'seat:' .. ME
for i = REST, #ARGV, 2 do
  local name, more = ARGV[i], ARGV[i + 1] - (Seats.seat_field(ME, '#' .. ARGV[i]) or 0)
  if more > 0 then
    call('HSET', seat, '#' .. name, ARGV[i + 1])
    count(name, more)
    if string.match(name, '^via_') then count('consumed', more) end
    if name ~= 'reader_wait_us' then count('produced', more) end
  end
end
if args.awaited == '' then
  call('HDEL', seat, 'awaited')
else
  call('HSET', seat, 'awaited', args.awaited, 'awaited_since', int(now() - args.age))
end
return {'ok', state.roster or '0', call('SRANDMEMBER', Ends.SILENT, PAGE)}
