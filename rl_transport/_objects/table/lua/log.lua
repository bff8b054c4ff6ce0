-- Sets a metric to a value, or appends the value to it. The hash of metrics says which of the two was done last.

local values = OBJECT .. 'metric:' .. args.key
if args.append == 0 then call('DEL', values) end
if call('LLEN', values) >= args.most then return {'full'} end
call('RPUSH', values, args.value)
call('HSET', OBJECT .. 'metrics', args.key, args.append)
return {'ok'}
