-- Merges settings into an object. Each is {name, JSON value, how, whether it shapes the data},
-- where `how` is default, named or changed. Returns a refusal, or nothing if all were taken.
local function merge_settings(settings)
  local key = OBJECT .. 'settings'
  local stored, written = hash(key), counter('produced') > 0
  for _, wish in ipairs(settings) do
    local name, value, how, shapes = wish[1], wish[2], wish[3], wish[4]
    if stored[name] and stored[name] ~= value and how ~= 'default' then
      if shapes and written then return {'frozen', name, stored[name]} end
      if how == 'named' and stored['named:' .. name] then
        return {'mismatch', name, stored[name]}
      end
    end
  end
  for _, wish in ipairs(settings) do
    stored[wish[1]] = wish[3] == 'default' and stored[wish[1]] or wish[2]
  end
  local conflict = hooks.conflict and hooks.conflict(function(name) return tonumber(stored[name]) end)
  if conflict then return {'conflict', conflict} end
  for _, wish in ipairs(settings) do
    if wish[3] == 'default' then
      call('HSETNX', key, wish[1], wish[2])
    else
      call('HSET', key, wish[1], wish[2], 'named:' .. wish[1], 1)
    end
  end
end
