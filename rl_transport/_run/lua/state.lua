-- Reading `state`, in any script. This follows whole.lua or common.lua.

local function recall(field) return tonumber(state[field]) or 0 end

-- A setting is JSON, and left out if it is null. `limit` reads a number, and `choice` a word.
local function setting(name) return state['=' .. name] end
local function limit(name) return tonumber(state['=' .. name]) end
local function choice(name) return string.sub(state['=' .. name], 2, -2) end
