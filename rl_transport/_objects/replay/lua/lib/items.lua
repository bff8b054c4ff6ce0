-- A replay buffer's items: which are on offer, and which goes next.

local Buckets = require('replay.buckets')
local Budget = require('delivery.budget')
local Cache = require('replay.cache')
local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local Pins = require('delivery.pins')
local Writers = require('delivery.writers')
local M = ...

M.RECORDS = OBJECT .. 'records' -- key -> record
M.FACTS = OBJECT .. 'facts' -- key -> "size payload version priority uses address"
M.AGES = OBJECT .. 'ages' -- key -> key
M.LOWEST = OBJECT .. 'lowest' -- for that kind of eviction: padded key -> priority
M.RANKING = OBJECT .. 'ranking' -- for the samplers that go in order: who is on offer
M.VERSIONS = OBJECT .. 'versions' -- key -> version
M.COOLING = OBJECT .. 'cooling' -- key -> when it is on offer again
-- A sample pins what it still has to read, and a pinned item's bytes outlast its removal.
-- A long sample is kept in pages, which are named "read", "read.1", "read.2" and so on.
M.DRAWN = OBJECT .. 'drawn' -- "seat page" -> its items as sample.lua lists them
M.REMOVED = OBJECT .. 'limbo' -- key of a removed but pinned item -> its payload; the stored format fixes this name
M.SPENT = OBJECT .. 'spent' -- "seat page key" -> the facts of an item that the read has used up
local RANKED, WITHDRAWN = 'ranked', '-' -- in place of an address
local LAST_KEY = 999999999999999

M.facts = Cache.cached(M.FACTS)
M.sampler, M.exponent, M.by_lowest = choice('sampler'), limit('exponent'), choice('evict') == 'lowest'

function M.save_items()
  M.facts.save()
  Buckets.save_buckets()
end
at_end.object = M.save_items

function M.stored() return counter('items') end
function M.room() return (limit('max_items') or math.huge) - counter('items') end
function M.is_random() return M.sampler == 'uniform' or M.sampler == 'prioritized' end
local function weight_of(priority) return M.sampler == 'uniform' and 1 or tonumber(priority) ^ M.exponent end

function M.item_at(key)
  local size, payload, version, priority, uses, address =
    string.match(M.facts.get(key) or '', '^(%d+) (%S+) (%S+) (%S+) (%d+) (%S+)$')
  return size and {key = key, size = size, payload = payload, version = version, priority = priority,
    uses = uses, address = address}
end

function M.save(item)
  M.facts.set(item.key, item.size .. ' ' .. item.payload .. ' ' .. item.version .. ' ' .. item.priority
    .. ' ' .. item.uses .. ' ' .. item.address)
end

-- An item's name in RANKING, which breaks ties: the oldest comes first for `highest`, and otherwise the newest. The
-- same function turns such a name back into the key.
function M.rank_name(key) return pad(M.sampler == 'highest' and key or LAST_KEY - tonumber(key)) end

function M.offer(item)
  if M.is_random() then
    item.address = Buckets.put_in(item.key, weight_of(item.priority))
  else
    local score = M.sampler == 'highest' and Buckets.exact(-tonumber(item.priority))
      or M.sampler == 'least_used' and item.uses or 0
    item.address = RANKED
    call('ZADD', M.RANKING, score, M.rank_name(item.key))
  end
end

function M.withdraw(item)
  if item.address == RANKED then
    call('ZREM', M.RANKING, M.rank_name(item.key))
  elseif item.address ~= WITHDRAWN then
    local moved = Buckets.take_out(item.address, weight_of(item.priority))
    if moved then M.facts.set(moved, string.match(M.facts.get(moved), '^.* ') .. item.address) end
  end
  item.address = WITHDRAWN
end

function M.set_priority(item, priority)
  local is_in_place = item.address == WITHDRAWN or M.sampler == 'uniform'
    or (M.is_random() and Buckets.reweigh(item.address, item.key, weight_of(item.priority), weight_of(priority)))
  if not is_in_place then M.withdraw(item) end
  item.priority = priority
  if not is_in_place then M.offer(item) end
  if M.by_lowest then call('ZADD', M.LOWEST, priority, pad(item.key)) end
end

function M.note_priority(highest)
  if highest and highest > tonumber(state.top or -1) then remember('top', Buckets.exact(highest)) end
end

function M.remove(item, outcome, is_about_to_be_pinned)
  local key = item.key
  spend(1.5)
  if item.address == WITHDRAWN then call('ZREM', M.COOLING, key) end
  M.withdraw(item)
  M.facts.set(key, false)
  call('ZREM', M.AGES, key)
  if M.by_lowest then call('ZREM', M.LOWEST, pad(key)) end
  if item.version ~= '-' then call('ZREM', M.VERSIONS, key) end
  if is_about_to_be_pinned or Pins.is_pinned(key) then
    call('HSET', M.REMOVED, key, item.payload)
  else
    call('HDEL', M.RECORDS, key)
    Payloads.free(item.payload)
  end
  count('items', -1)
  count('bytes', -tonumber(item.size))
  count(outcome, 1)
end

function M.index(item)
  M.offer(item)
  M.save(item)
  if M.by_lowest then call('ZADD', M.LOWEST, item.priority, pad(item.key)) end
  if item.version ~= '-' then call('ZADD', M.VERSIONS, item.version, item.key) end
end

-- Undoes the use that removed an item at max_uses, because the read that made it has failed.
local function restore(key, its_facts)
  M.facts.set(key, its_facts)
  local item = M.item_at(key)
  call('HDEL', M.REMOVED, key)
  call('ZADD', M.AGES, key, key)
  M.index(item)
  count('items', 1)
  count('bytes', tonumber(item.size))
  count('consumed', -1)
  -- Otherwise pacing would hold back the sample that the item is now waiting for.
  remember('samples', math.max(0, recall('samples') - 1))
  wake('data')
end

-- If the read has `failed`, what it used up comes back.
function M.end_read(read, failed)
  for _, key in ipairs(Pins.pinned_by(read)) do
    local its_facts = failed and call('HGET', M.SPENT, read .. ' ' .. key)
    if call('HDEL', M.SPENT, read .. ' ' .. key) == 1 and its_facts then restore(key, its_facts) end
  end
  local unpinned, removed = Pins.unpin(read), {}
  for i, payload in ipairs(in_pieces('HMGET', M.REMOVED, unpinned)) do
    if payload then
      removed[#removed + 1] = unpinned[i]
      Payloads.free(payload)
    end
  end
  in_pieces('HDEL', M.REMOVED, removed)
  in_pieces('HDEL', M.RECORDS, removed)
  call('HDEL', M.DRAWN, read)
end

function M.page_name(read, page) return page == 0 and read or read .. '.' .. page end

-- First removes the items of its input, each of which is followed by its outcome.
function M.unpin_step(job)
  if job.at < job.size then
    local reject = Jobs.next_input(job, 2)
    local item = M.item_at(reject[1])
    return item and M.remove(item, reject[2]) or nil
  end
  local name = M.page_name(job.read, job.page)
  if call('HEXISTS', Pins.READS, name) == 0 then return {'ok'} end
  M.end_read(name, job.failed)
  job.page = job.page + 1
end

-- After the limits have been lowered, an add evicts at most `left` items, and later adds go on.
function M.evict_step(job)
  local items, bytes, stored = Budget.room()
  while (items < 0 or bytes < 0) and job.left > 0 do
    if work_left <= 0 then return end
    local victim = M.item_at(int(tonumber(call('ZRANGE', M.by_lowest and M.LOWEST or M.AGES, 0, 0)[1])))
    bytes = bytes + Budget.cost(tonumber(victim.size), stored)
    items, stored, job.left = items + 1, stored - 1, job.left - 1
    M.remove(victim, 'dropped_overflow')
  end
  return true
end

-- The `details` of sample.lua's reply: the records of the items drawn, or the notes of the writers that have failed.
function M.sampled_records(words)
  local keys = {}
  for key in string.gmatch(words, ' (%d+):') do keys[#keys + 1] = key end
  if string.match(words, '^workers_failed') then return Writers.latest_failures(0) end
  return in_pieces('HMGET', M.RECORDS, keys)
end
