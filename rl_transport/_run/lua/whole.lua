-- What a whole script has beside the prelude.

-- A table that is filled when it is first used.
local fillers, LAZY = {}, {}
function LAZY.__index(self, key)
  setmetatable(self, nil)
  fillers[self](self)
  return self[key]
end
function LAZY.__newindex(self, key, value)
  LAZY.__index(self, key)
  self[key] = value
end
local function lazy(fill)
  local self = setmetatable({}, LAZY)
  fillers[self] = fill
  return self
end

-- The linker defines `fill_module`, which has the bodies of all modules.
local modules, names, fill_module = {}, {}, nil
local function fill(module) fill_module(names[module], module) end
local function require(name)
  if not modules[name] then
    modules[name] = lazy(fill)
    names[modules[name]] = name
  end
  return modules[name]
end

-- The state is read at most once. Changes are collected, and written when the script ends.
local state, changed_state = lazy(function(self) hash(STATE, self) end), {}
local function remember(field, value)
  if type(value) == 'number' then value = int(value) end
  if value ~= state[field] then state[field], changed_state[field] = value, true end
end

local function remember_all(changes)
  for i = 1, #changes, 2 do remember(changes[i], changes[i + 1]) end
end

local counts = {}
local function count(name, amount) counts[name] = (counts[name] or 0) + amount end
local function counter(name) return (state['#' .. name] or 0) + (counts[name] or 0) end
