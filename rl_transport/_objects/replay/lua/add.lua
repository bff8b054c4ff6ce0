-- Adds items in order, for as long as the limiter lets them in, and evicts to stay within the limits. Each entry's
-- arguments are its priority, by default the highest so far, and its version. `restores` says that the items are those
-- of a snapshot, which are not paced, and `keeps_all` that the limits have held them before.

local Buckets = require('replay.buckets')
local Budget = require('delivery.budget')
local Ending = require('delivery.ending')
local Items = require('replay.items')
local Jobs = require('run.jobs')
local Limiter = require('delivery.limiter')
local Payloads = require('payload.payloads')
local Settings = require('run.settings')
local Writers = require('delivery.writers')

if Ending.is_finished() then return {'finished', 0} end
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
local items, bytes, stored = Budget.room()
local allowed = args.restores == 1 and math.huge or Limiter.inserts_allowed(counter('items'))
local first = recall('last') + 1
local status, taken, records, ages, highest = 'ok', 0, {}, {}, tonumber(state.top or '')
local result = int(first)

for i = REST, #ARGV, 5 do
  local size, key = tonumber(ARGV[i]), int(first + taken)
  if size > (limit('max_bytes') or math.huge) then
    status, result = taken > 0 and 'ok' or 'too_large', taken > 0 and result or ARGV[i]
    break
  end
  if taken >= allowed then status = Budget.block(args.token, size) break end
  if ARGV[i + 1] == Payloads.ASKING then status = 'room' break end
  local item = {key = key, size = ARGV[i], payload = Payloads.adopt(ARGV[i + 1], ARGV[i]), version = ARGV[i + 4],
    uses = '0', priority = ARGV[i + 3] ~= '' and ARGV[i + 3] or Buckets.exact(highest or 1)}
  highest = math.max(highest or 0, tonumber(item.priority))
  Items.index(item)
  records[#records + 1], records[#records + 2], ages[#ages + 1], ages[#ages + 2] = key, ARGV[i + 2], key, key
  items, bytes, taken = items - 1, bytes - Budget.cost(size, stored + taken + 1), taken + 1
  count('bytes', size)
end
if taken == 0 then return {status, 0, result} end
-- A snapshot of format 2 filled its max_bytes without bookkeeping. It loads whole, and later adds evict.
if args.keeps_all == 1 then bytes = (limit('max_bytes') or math.huge) - counter('bytes') end

in_pieces('HSET', Items.RECORDS, records)
in_pieces('ZADD', Items.AGES, ages)
count('items', taken)
count('produced', taken)
remember('last', first + taken - 1)
Limiter.note_inserts(taken, args.restores == 1)
if bytes < 0 then remember('is_full', 1) end
Items.note_priority(highest)
Writers.note_writer()
if items < 0 or bytes < 0 then Jobs.start_job('evict', Items.evict_step, {left = 5000}) end
if status == 'ok' then Budget.unblock(args.token) end
if state.wanted then
  local balance, _, slack = Limiter.owed()
  if state.is_full or (counter('items') >= math.max(limit('min_items'), recall('distinct'))
    and (not balance or balance - recall('wanted') >= -slack)) then
    remember('wanted', nil)
    remember('distinct', nil)
    wake('data')
  end
end
-- The user has given max_items and left max_bytes alone, and may not expect that to evict first.
local is_surprise = bytes < 0 and items >= 0 and limit('max_items') and Settings.is_named('max_items')
  and not Settings.is_named('max_bytes')
return {status, taken, result, is_surprise and 1 or 0}
