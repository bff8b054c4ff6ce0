-- One heartbeat, which also declares silent members dead. A repeat is one more heartbeat.
-- ok <microseconds until the next member is due> <members> <news counter> | rolled_back

local key = PREFIX .. 'member:' .. ME
if tonumber(call('HGET', key .. ':lanes', 'calls')) < confirmed then return {'rolled_back'} end
local clock = advance_clock(credit)
call('ZADD', ALIVE, int(clock + timeout), ME)
call('HSET', key, 'seen', int(now()))
reap(clock)
local due = tonumber(call('ZRANGE', ALIVE, 0, 0, 'WITHSCORES')[2])
return {'ok', due - clock, call('ZCARD', ALIVE), call('HGET', RUN, 'news') or '0'}
