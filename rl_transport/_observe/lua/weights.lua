-- The newest weights, or the newest with the key as their label.

for _, serial in ipairs(call('ZREVRANGE', ORDER, 0, -1)) do
  local label = string.match(call('HGET', VERSIONS, serial), '^%S+')
  if key == '' or key == label then return {label, {{'', call('HGET', RECORDS, serial)}}} end
end
return {}
