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

-- Each setting has a `name`, a `value` as JSON, `shapes_data` and `how`, which is "default" (the caller left it out),
-- "named" (given when opening) or "changed" (given to configure). Returns a refusal, or nothing if all were taken.
function M.merge_settings(settings)
  local key = OBJECT .. 'settings'
  local stored, written = hash(key), counter('produced') > 0
  for _, setting in ipairs(settings) do
    local name, value, how = setting.name, setting.value, setting.how
    if stored[name] and stored[name] ~= value and how ~= 'default' then
      if setting.shapes_data and written then return {'frozen', name, stored[name]} end
      if how == 'named' and is_binding(stored['named:' .. name]) then
        return {'mismatch', name, stored[name]}
      end
    end
  end
  for _, setting in ipairs(settings) do
    stored[setting.name] = setting.how == 'default' and stored[setting.name] or setting.value
  end
  local conflict = Hooks.conflict and Hooks.conflict(function(name) return tonumber(stored[name]) end, stored)
  if conflict then return {'conflict', conflict} end
  for _, setting in ipairs(settings) do
    if setting.how == 'default' then
      call('HSETNX', key, setting.name, setting.value)
    else
      call('HSET', key, setting.name, setting.value, 'named:' .. setting.name, Launches.signature(MEMBER))
    end
    settings_json[setting.name] = stored[setting.name]
  end
end
