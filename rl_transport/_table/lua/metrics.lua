-- Reads the metrics. ok <each as its key, whether it is appended to, and its values>

local found = {}
for key, append in pairs(hash(OBJECT .. 'metrics')) do
  found[#found + 1] = {key, append, call('LRANGE', OBJECT .. 'metric:' .. key, 0, -1)}
end
return {'ok', found}
