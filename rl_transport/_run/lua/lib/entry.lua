-- The entry points, which decide whether a script may run, and the saving that follows every script.

local Gate = require('run.gate')
local Presence = require('run.presence')
local M = ...

function M.collect_garbage()
  if not Gate.has_much_garbage() then return end
  collectgarbage()
  if call('EXISTS', RUN) == 1 then call('HSET', RUN, 'lua_kilobytes', int(collectgarbage('count'))) end
end

-- Writes what modules have collected. Each of these steps may leave more for the later ones.
local function save()
  if at_end.object then at_end.object() end
  if at_end.wake_ups then at_end.wake_ups() end
  local stored, deleted = {}, {}
  for name, amount in pairs(counts) do
    if amount ~= 0 then
      local field = '#' .. name
      state[field], changed_state[field] = int((state[field] or 0) + amount), true
    end
    counts[name] = nil
  end
  for field in pairs(changed_state) do
    local value = state[field]
    if value then stored[#stored + 1], stored[#stored + 2] = field, value else deleted[#deleted + 1] = field end
    changed_state[field] = nil
  end
  in_pieces('HSET', STATE, stored)
  in_pieces('HDEL', STATE, deleted)
end

-- Saves, and ends the reply with what the caller is to do next.
function M.conclude(reply)
  if ARGV[5] ~= '' and ME ~= MEMBER and call('EXISTS', RUN) == 1 then Gate.count_wait() end
  save()
  reply[#reply + 1] = Gate.requests() + (at_end.has_jobs and reply[1] ~= 'more' and 4 or 0)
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

-- The reply to a call that is not run, and that must leave no trace.
local function refuse(...)
  ARGV[5] = ''
  return {...}
end

-- Nothing is done for a member that has ended, or for a seat that it no longer holds, or before the
-- object has caught up. "unseated" comes with the time at which the object was made, by which the
-- caller can tell whether its own has been deleted.
local function refusal()
  if ME ~= MEMBER and Gate.is_seated() then return Gate.is_behind() and refuse('behind', SCOPE) end
  if not Presence.is_alive(MEMBER) then return refuse('fenced') end
  if ME == MEMBER then return end
  if M.is_after_last_seat(string.match(ME, '%d+$')) then return refuse('unopened') end
  if call('EXISTS', OBJECT .. 'jobs') == 1 then return refuse('behind', SCOPE) end -- it may be being deleted
  return refuse('unseated', call('HGET', OBJECT .. 'settings', ':born') or '')
end

-- Entry point for a script that is safe to repeat by its nature.
function M.guarded(main)
  local refused = refusal()
  if refused then return refused end
  Gate.allow_over_maxmemory()
  M.collect_garbage()
  return main()
end

-- Entry point for a script that must not run twice. `details` adds what is too large to keep for a repeat, and is
-- worked out again for one. The reply "pending" means that a job is still working the real one out.
function M.once(main, grows, details)
  local lane, serial, is_not_new, words = Gate.look_at_lane()
  if is_not_new == 'repeat' then
    if details and call('EXISTS', OBJECT .. 'jobs') == 1 then return refuse('pending', SCOPE) end
    Gate.allow_over_maxmemory()
    ARGV[5] = '' -- the first call has counted the time waited
  else
    local refused = (not is_not_new or is_not_new == 'rolled_back') and refusal()
    if refused or is_not_new then return refused or refuse(is_not_new) end
    if not grows then Gate.allow_over_maxmemory() end
    call('HINCRBY', Gate.LANES, 'calls', '1') -- as the first write, this is refused over maxmemory
    M.collect_garbage()
    words = table.concat(main(), ' ')
  end
  call('HSET', Gate.LANES, lane, serial .. ' ' .. words) -- in a repeat, this gives WAIT a write to follow
  if words == 'pending' then return {'pending', SCOPE} end
  return {'once', words, details and details(words) or {}}
end
