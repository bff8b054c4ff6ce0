-- Adds chunks in order, for as long as the limiter lets steps in, and evicts to stay within the limits. An entry's
-- own arguments are its number of steps, its source, its highest priority, whether its first step has none, and whether
-- it is from a snapshot, and so is not paced.

local Budget = require('delivery.budget')
local Ending = require('delivery.ending')
local Limiter = require('delivery.limiter')
local Log = require('trajectories.log')
local Memory = require('trajectories.memory')
local Payloads = require('payload.payloads')
local Writers = require('delivery.writers')

if Ending.is_finished() then return {'finished', 0} end
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
local status, taken, added = 'ok', 0, 0
for i = REST, #ARGV, 8 do
  local size, location, record, steps, source, top, has_default = unpack(ARGV, i, i + 6)
  local is_restored = ARGV[i + 7] ~= ''
  steps = tonumber(steps)
  local cost = Memory.cost(tonumber(size), location == '-')
  -- A handle's first chunk also pays for the note that the handle will leave.
  if taken == 0 and call('HEXISTS', Log.SOURCES, ME) == 0 then cost = cost + Memory.NOTE_BYTES end
  if cost + Memory.reserve_for(steps) > (limit('max_bytes') or math.huge) then
    if taken == 0 then return {'too_large', 0, int(cost + Memory.reserve_for(steps))} end
    break
  end
  if steps > 0 and not (is_restored or state.is_starved) and Limiter.inserts_allowed(counter('items')) < 1 then
    status = Budget.block(args.token, size)
    break
  end
  if location == Payloads.ASKING then return {'room', 0} end
  Log.add(steps, cost, Payloads.adopt(location, size), source, record)
  if has_default ~= '' and not state.top then Log.note_priority('1') end
  Log.note_priority(top)
  if taken == 0 then call('HSET', Log.SOURCES, ME, source) end
  count('items', steps)
  count('produced', steps)
  count('bytes', cost)
  Limiter.note_inserts(steps, is_restored)
  remember('is_starved', nil)
  taken, added = taken + 1, added + cost
end
if taken == 0 then return {status, 0} end

Writers.note_writer()
if status == 'ok' then Budget.unblock(args.token) end
Memory.measure(added)
Log.evict()
wake('data')
local is_first_shortage = state.shortage == 'untold'
if is_first_shortage then remember('shortage', 'told') end
return {status, taken, Log.window(select(2, Limiter.owed())), int(Memory.budget() or 0), int(limit('max_steps') or 0),
  is_first_shortage and 1 or 0}
