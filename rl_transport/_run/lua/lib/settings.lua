-- Storing the settings that a handle gives for its object.

local Hooks = require('kind.hooks')
local Launches = require('run.launches')
local M = ...

-- "named:NAME" has the signature of the last handle that gave a setting. It binds the others until its launch is over.
local function is_binding(signature)
  return signature and signature ~= '' and not Launches.belonged(signature, Launches.latest.began, Launches.end_time())
end

function M.forget_naming(is_earlier)
  for field, signature in pairs(hash(OBJECT .. 'settings')) do
    if string.find(field, '^named:') and is_earlier(signature) then call('HSET', OBJECT .. 'settings', field, '') end
  end
end

-- The hash "settings" has them all, and who has named them. Scripts read the copy in the object's state.
local function copy_to_state(name, value) remember('=' .. name, value ~= 'null' and value or nil) end

-- Before format 3, an object had no such copy, and its counters had a hash of their own.
function M.gather_state()
  for name, value in pairs(hash(OBJECT .. 'settings')) do
    if not string.find(name, ':') then copy_to_state(name, value) end
  end
  for name, value in pairs(hash(OBJECT .. 'stats')) do remember('#' .. name, value) end
end

function M.is_named(name) return call('HEXISTS', OBJECT .. 'settings', 'named:' .. name) == 1 end

function M.store(name, value)
  call('HSET', OBJECT .. 'settings', name, value, 'named:' .. name, Launches.signature(MEMBER))
  copy_to_state(name, value)
end

-- Each setting has a `name`, a `value` as JSON, `shapes_data` and `how`, which is "default" (the caller left it out),
-- "named" (given when opening) or "changed" (given to configure). Returns a refusal, or nothing if all were taken.
function M.merge_settings(settings)
  local key = OBJECT .. 'settings'
  local stored, written = hash(key), counter('produced') > 0
  for _, given in ipairs(settings) do
    local name, value, how = given.name, given.value, given.how
    if stored[name] and stored[name] ~= value and how ~= 'default' then
      if given.shapes_data and written then return {'frozen', name, stored[name]} end
      if how == 'named' and is_binding(stored['named:' .. name]) then
        return {'mismatch', name, stored[name]}
      end
    end
  end
  for _, given in ipairs(settings) do
    stored[given.name] = given.how == 'default' and stored[given.name] or given.value
  end
  local conflict = Hooks.conflict and Hooks.conflict(function(name) return tonumber(stored[name]) end, stored)
  if conflict then return {'conflict', conflict} end
  for _, given in ipairs(settings) do
    if given.how ~= 'default' then
      M.store(given.name, given.value)
    elseif call('HSETNX', key, given.name, given.value) == 1 then
      copy_to_state(given.name, given.value)
    end
  end
end
