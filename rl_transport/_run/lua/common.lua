-- What a common script has beside the prelude. It handles only the usual case of a busy call, and leaves any other to
-- the whole script, before its first write. It changes so little that writing each change at once costs least.

local state = hash(STATE)

local function remember(field, value)
  if type(value) == 'number' then value = int(value) end
  if value then call('HSET', STATE, field, value) else call('HDEL', STATE, field) end
  state[field] = value
end

-- For a list of fields, each followed by its new text.
local function remember_all(changes)
  for i = 1, #changes, 2 do state[changes[i]] = changes[i + 1] end
  in_pieces('HSET', STATE, changes)
end

local function count(name, amount) state['#' .. name] = call('HINCRBY', STATE, '#' .. name, int(amount)) end
local function counter(name) return tonumber(state['#' .. name]) or 0 end
