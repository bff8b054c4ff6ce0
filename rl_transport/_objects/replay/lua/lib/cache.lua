-- Saves commands on a hash whose fields one script reads and changes many times.

local M = ...

-- A hash that is read once and written at the end. False stands for a missing field.
function M.cached(key)
  local cache = {values = {}, changed = {}}
  function cache.get(field)
    if cache.values[field] == nil then cache.values[field] = call('HGET', key, field) end
    return cache.values[field]
  end
  function cache.read_ahead(fields)
    for i, value in ipairs(in_pieces('HMGET', key, fields)) do
      if cache.values[fields[i]] == nil then cache.values[fields[i]] = value end
    end
  end
  function cache.set(field, value) cache.values[field], cache.changed[field] = value, true end
  function cache.save()
    local stored, deleted = {}, {}
    for field in pairs(cache.changed) do
      local value = cache.values[field]
      if value then stored[#stored + 1], stored[#stored + 2] = field, value else deleted[#deleted + 1] = field end
    end
    in_pieces('HSET', key, stored)
    in_pieces('HDEL', key, deleted)
    cache.changed = {}
  end
  return cache
end
