-- Removes the values that have been read from the front of metrics. rest() has each key, and how many values to remove.

for i = REST, #ARGV, 2 do
  local values = OBJECT .. 'metric:' .. ARGV[i]
  call('LTRIM', values, ARGV[i + 1], -1)
  if call('EXISTS', values) == 0 then call('HDEL', OBJECT .. 'metrics', ARGV[i]) end
end
return {'ok'}
