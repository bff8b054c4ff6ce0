-- The entry points, which decide whether a script may run, and the saving that follows every script.

local Presence = require('run.presence')
local M = ...

-- Over maxmemory, Redis refuses a script only if its first write could grow memory.
function M.allow_over_maxmemory() call('DEL', KEYS[2]) end

-- Whether the object has jobs, or seats that have ended or fallen silent, to deal with first.
function M.is_behind() return call('EXISTS', OBJECT .. 'left', OBJECT .. 'silences', OBJECT .. 'jobs') > 0 end

-- Newer servers count Lua's garbage towards maxmemory, and are slow to collect a large reply's.
-- What survives a collection is noted, or a server with many scripts would collect at every call.
function M.collect_garbage()
  local beyond = collectgarbage and collectgarbage('count') - 16384 or 0
  if beyond > 0 and beyond > tonumber(call('HGET', RUN, 'lua_kilobytes') or 0) then
    collectgarbage()
    if call('EXISTS', RUN) == 1 then call('HSET', RUN, 'lua_kilobytes', int(collectgarbage('count'))) end
  end
end

-- Writes what modules have collected. Each of these steps may leave more for the later ones.
local function save()
  if at_end.object then at_end.object() end
  if at_end.wake_ups then at_end.wake_ups() end
  if at_end.ledger then at_end.ledger() end
  local stored, deleted, totals = {}, {}, {}
  for field in pairs(changed_state) do
    local value = state[field]
    if value then stored[#stored + 1], stored[#stored + 2] = field, value else deleted[#deleted + 1] = field end
    changed_state[field] = nil
  end
  for name, amount in pairs(counts) do
    if amount ~= 0 then
      counters[name] = int(counter(name))
      totals[#totals + 1], totals[#totals + 2] = name, counters[name]
    end
    counts[name] = nil
  end
  in_pieces('HSET', OBJECT .. 'state', stored)
  in_pieces('HDEL', OBJECT .. 'state', deleted)
  in_pieces('HSET', OBJECT .. 'stats', totals)
end

-- Saves, and ends the reply with what the caller is to do next. member.py has the same numbers.
function M.conclude(reply)
  local waited = ARGV[5] -- the time for which the caller has waited since its last call
  if waited ~= '' and ME ~= MEMBER and call('EXISTS', RUN) == 1 then
    local name, amount = string.match(waited, '^(%S+) (%d+)$')
    count(name, tonumber(amount))
  end
  save()
  reply[#reply + 1] = (at_end.has_chunks_to_delete and 1 or 0) + (at_end.has_files_to_delete and 2 or 0)
    + (at_end.has_jobs and reply[1] ~= 'more' and 4 or 0)
  return reply
end

-- The reply of a script that only reads, and so has nothing to save.
function M.unsaved(reply)
  reply[#reply + 1] = 0
  return reply
end

-- If this holds for a seat that the caller was given, a failover or an older snapshot has undone its opening. The
-- caller is then told "unopened", and joins anew, which gives all its handles new seats.
function M.is_after_last_seat(serial)
  return tonumber(serial) > tonumber(call('HGET', PREFIX .. 'member:' .. MEMBER, 'last_seat') or 0)
end

-- Nothing is done for a member that has ended, or for a seat that it no longer holds, or before the
-- object has caught up. "unseated" comes with the time at which the object was made, by which the
-- caller can tell whether its own has been deleted.
local function refusal()
  if ME == MEMBER then return not Presence.is_alive(ME) and {'fenced', 0} end
  if call('SISMEMBER', PREFIX .. 'member:' .. MEMBER .. ':seats', ME) == 1 then
    return M.is_behind() and {'behind', SCOPE, 0}
  end
  if not Presence.is_alive(MEMBER) then return {'fenced', 0} end
  if M.is_after_last_seat(string.match(ME, '%d+$')) then return {'unopened', 0} end
  if call('EXISTS', OBJECT .. 'jobs') == 1 then return {'behind', SCOPE, 0} end -- it may be being deleted
  return {'unseated', call('HGET', OBJECT .. 'settings', ':born') or '', 0}
end

-- Entry point for a script that is safe to repeat by its nature.
function M.guarded(main)
  local refused = refusal()
  if refused then return refused end
  M.allow_over_maxmemory()
  M.collect_garbage()
  return M.conclude(main())
end

-- Entry point for a script that must not run twice. The caller sends it through one of its lanes. A
-- lane has one call in flight, and keeps that call's reply, a list of words, to answer a repeat.
-- `details` adds what is too large to keep, and is worked out again for a repeat. The reply
-- "pending" means that a job is still working the real one out.
function M.once(main, grows, details)
  local lanes = PREFIX .. 'member:' .. MEMBER .. ':lanes'
  local lane, serial, confirmed = string.match(ARGV[3], '^(%d+) (%d+) (%d+) ')
  local last_call, calls = unpack(call('HMGET', lanes, lane, 'calls'))
  local last, words = string.match(last_call or '0 ', '^(%d+) (.*)$')
  if tonumber(last) > tonumber(serial) then return {'superseded', 0} end
  if last ~= serial then
    if not calls then return {'forgotten', 0} end
    local refused = refusal()
    if refused then return refused end
    if tonumber(calls) < tonumber(confirmed) then return {'rolled_back', 0} end
    if not grows then M.allow_over_maxmemory() end
    call('HINCRBY', lanes, 'calls', 1) -- as the first write, this is refused over maxmemory
    M.collect_garbage()
    words = table.concat(main(), ' ')
  else
    if details and call('EXISTS', OBJECT .. 'jobs') == 1 then return {'pending', SCOPE, 0} end
    M.allow_over_maxmemory()
    ARGV[5] = '' -- the first call has counted the time waited
  end
  call('HSET', lanes, lane, serial .. ' ' .. words) -- in a repeat, this gives WAIT a write to follow
  if words == 'pending' then return M.conclude({'pending', SCOPE}) end
  return M.conclude({'once', words, details and details(words) or {}})
end
