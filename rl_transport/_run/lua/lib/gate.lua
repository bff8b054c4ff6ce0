-- Whether a call may run. entry.lua has what a whole script does if it may not.
--
-- A call that must not run twice is sent through one of its member's lanes. A lane has one call in flight, and keeps
-- that call's reply, a list of words, to answer a repeat.

local M = ...

M.LANES = PREFIX .. 'member:' .. MEMBER .. ':lanes'

-- Over maxmemory, Redis refuses a script only if its first write could grow memory.
function M.allow_over_maxmemory() call('DEL', KEYS[2]) end

-- Whether the object has jobs, or seats that have ended or fallen silent, to deal with first.
function M.is_behind() return call('EXISTS', OBJECT .. 'left', OBJECT .. 'silences', OBJECT .. 'jobs') > 0 end

function M.is_seated() return call('SISMEMBER', PREFIX .. 'member:' .. MEMBER .. ':seats', ME) == 1 end

-- Newer servers count Lua's garbage towards maxmemory, and are slow to collect a large reply's.
-- What survives a collection is noted, or a server with many scripts would collect at every call.
function M.has_much_garbage()
  local beyond = collectgarbage and collectgarbage('count') - 16384 or 0
  return beyond > 0 and beyond > tonumber(call('HGET', RUN, 'lua_kilobytes') or 0)
end

-- The call's lane and serial. Unless the call is new, there follows what it is instead and, for a "repeat", its reply.
function M.look_at_lane()
  local lane, serial, confirmed = string.match(ARGV[3], '^(%d+) (%d+) (%d+) ')
  local stored = call('HMGET', M.LANES, lane, 'calls')
  local last = string.match(stored[1] or '0', '^%d+')
  if last == serial then return lane, serial, 'repeat', string.sub(stored[1], #last + 2) end
  if last + 0 > serial + 0 then return lane, serial, 'superseded' end
  if not stored[2] then return lane, serial, 'forgotten' end
  return lane, serial, stored[2] + 0 < confirmed + 0 and 'rolled_back'
end

-- ARGV[5] has the time for which the caller has waited since its last call.
function M.count_wait()
  local name, amount = string.match(ARGV[5], '^(%S+) (%d+)$')
  count(name, tonumber(amount))
end

-- What the caller is to do next, which ends every reply. member.py has the same numbers.
function M.requests() return (at_end.has_chunks_to_delete and 1 or 0) + (at_end.has_files_to_delete and 2 or 0) end

-- Entry point for a common script that must not run twice. `main` returns its reply's words and details, or nothing if
-- the case is not the usual one.
function M.once_if_common(main)
  local lane, serial, is_not_new = M.look_at_lane()
  if is_not_new or not M.is_seated() or M.is_behind() or M.has_much_garbage() then return {'rare'} end
  local words, details = main()
  if not words then return {'rare'} end
  call('HINCRBY', M.LANES, 'calls', '1')
  call('HSET', M.LANES, lane, serial .. ' ' .. words)
  if ARGV[5] ~= '' then M.count_wait() end
  return {'once', words, details or 0, M.requests()}
end

-- Entry point for a common script that only reads. The delete is a write, so that a server which has become a replica
-- refuses the call.
function M.read_if_common(main)
  local reply = M.is_seated() and not M.is_behind() and not M.has_much_garbage() and main()
  if not reply then return {'rare'} end
  M.allow_over_maxmemory()
  if ARGV[5] ~= '' then M.count_wait() end
  reply[#reply + 1] = 0
  return reply
end
