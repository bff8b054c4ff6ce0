-- Frees one page of the payloads that wait to be freed, and lists the work that only a client can do. The caller
-- reports what it has done since its last call: rest() has the `garbage` whose chunks it has deleted, and `swept` is
-- the `sweep` that it has finished.
-- After a member's death, one member at a time is asked to sweep for what it left behind. `sweep` is then the number of
-- deaths so far, and otherwise 0. `moves` are payloads to copy into Redis, and `questions` come from ask_reach.lua.

local Ledger = require('payload.ledger')
local Presence = require('run.presence')

in_pieces('SREM', Ledger.GARBAGE, rest())
local later = call('EXISTS', Ledger.TO_FREE) == 0 and call('LPOP', Ledger.TO_FREE_LATER)
if later then call('RENAME', later, Ledger.TO_FREE) end
for _, id in ipairs(call('SPOP', Ledger.TO_FREE, 500)) do Ledger.forget_payload(id) end
if args.swept then call('HSET', RUN, 'swept', int(args.swept), 'sweeper', '') end

local sweep = 0
local state = call('HMGET', RUN, 'deaths', 'swept', 'sweeper')
if args.may_sweep == 1 and state[1] and state[1] ~= state[2] then
  if state[3] == ME or not Presence.is_alive(state[3] or '') or Presence.is_silent(state[3]) then
    call('HSET', RUN, 'sweeper', ME)
    sweep = tonumber(state[1])
  end
end
local files = at_end.has_files_to_delete and 1 or 0
at_end.has_chunks_to_delete, at_end.has_files_to_delete = false, false
return {'ok', call('EXISTS', Ledger.TO_FREE, Ledger.TO_FREE_LATER), files, call('SRANDMEMBER', Ledger.GARBAGE, 500),
  call('SRANDMEMBER', PREFIX .. 'member:' .. ME .. ':moves', 100), sweep,
  call('HGETALL', PREFIX .. 'member:' .. ME .. ':questions')}
