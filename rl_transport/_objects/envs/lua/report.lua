-- Takes note of the pool's counters, and of the environments that it has `awaited` for `age` microseconds. rest() has
-- the name and the total of each counter, so a repeat adds nothing. The reply has the roster's version, and some of the
-- servers that send no heartbeats.

local Ends = require('channel.ends')

local seat = PREFIX .. 'seat:' .. ME
Ends.count_totals(function(name, more)
  if string.match(name, '^via_') then count('consumed', more) end
  if name ~= 'reader_wait_us' then count('produced', more) end
end)
if args.awaited == '' then
  call('HDEL', seat, 'awaited')
else
  call('HSET', seat, 'awaited', args.awaited, 'awaited_since', int(now() - args.age))
end
return {'ok', state.roster or '0', call('SRANDMEMBER', Ends.SILENT, PAGE)}
