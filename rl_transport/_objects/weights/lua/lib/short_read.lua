-- What the short paths of pin.lua and unpin.lua share. payload/lua/lib/short_write.lua says what a short path is.

local M = ...
local call = redis.call
M.PREFIX = string.sub(KEYS[1], 1, -4)
M.OBJECT, M.READ = M.PREFIX .. ARGV[1], ARGV[2] .. ' ' .. args.read
M.newest = call('HGET', M.OBJECT .. 'state', 'serial') -- unless that version has been dropped

-- Makes the checks of entry.lua. The delete lets the script go on over maxmemory.
function M.is_common()
  return M.newest and ARGV[5] == ''
    and call('SISMEMBER', M.PREFIX .. 'member:' .. string.sub(ARGV[2], 1, 20) .. ':seats', ARGV[2]) == 1
    and call('EXISTS', M.OBJECT .. 'left', M.OBJECT .. 'silences', M.OBJECT .. 'jobs') == 0 and call('DEL', KEYS[2])
end
