-- Sets a metric to a value, or appends to it. The hash of metrics says which was done last.
-- ok | full

local values = OBJECT .. 'metric:' .. key
if append == 0 then call('DEL', values) end
if call('LLEN', values) >= most then return {'full'} end
call('RPUSH', values, value)
call('HSET', OBJECT .. 'metrics', key, append)
return {'ok'}
