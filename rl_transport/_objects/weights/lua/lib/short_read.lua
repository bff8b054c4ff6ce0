-- What the short path of pin.lua needs of the prelude and of entry.lua.

local M = ...
local call, PREFIX = redis.call, string.sub(KEYS[1], 1, -4)
M.OBJECT = PREFIX .. ARGV[1]

-- Makes the checks of entry.lua. The delete is a write, so a server that has become a replica refuses the call.
function M.is_common()
  return ARGV[5] == ''
    and call('SISMEMBER', PREFIX .. 'member:' .. string.sub(ARGV[2], 1, 20) .. ':seats', ARGV[2]) == 1
    and call('EXISTS', M.OBJECT .. 'left', M.OBJECT .. 'silences', M.OBJECT .. 'jobs') == 0 and call('DEL', KEYS[2])
end
