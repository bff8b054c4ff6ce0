-- A queue of format 1 or 2. An entry of its stream has a field "r" with the record of each of some consecutive items,
-- and the hash "facts" has "size payload version time" for each that is stored.

local Groups = require('queue.groups')
local Items = require('queue.items')
local Stream = require('queue.stream')
local M = ...

local STREAM, FACTS = OBJECT .. 'stream', OBJECT .. 'facts'

-- Format 1 has a consumer group for each group. An item that the cursor has passed is pending there for the consumer
-- "leased" or "waiting", and its delivery count is its attempt.
local function convert_consumer_group(group)
  local entries, waiting = {}, {}
  for i, pending in ipairs(call('XPENDING', STREAM, group, '-', '+', PAGE)) do
    local entry, consumer, _, attempt = unpack(pending)
    local id = string.sub(entry, 1, -3)
    entries[i], waiting[#waiting + 1] = entry, consumer == 'waiting' and id or nil
    if attempt > 1 then call('HSET', Groups.attempts_hash(group), id, attempt) end
  end
  Groups.enter_waiting(group, waiting)
  spend(#entries)
  if #entries > 0 then call('XACK', STREAM, group, unpack(entries)) else call('XGROUP', 'DESTROY', STREAM, group) end
end

-- Calls `visit` with the id, the facts and the record of each stored item in the first entry from `from` on. Returns
-- that entry's id.
local function visit_entry(from, visit)
  local entry = call('XRANGE', STREAM, from, '+', 'COUNT', 1)[1]
  for i = 1, entry and #entry[2] / 2 or 0 do
    local id = int(string.sub(entry[1], 1, -3) - #entry[2] / 2 + i)
    local facts = call('HGET', FACTS, id)
    if facts then visit(id, facts, entry[2][2 * i]) end
    spend(1 + #entry[2][2 * i] / 4096)
  end
  return entry and entry[1]
end

-- Each item becomes a bundle of its own.
function M.upgrade_step()
  if call('EXISTS', OBJECT .. 'leases') == 1 then remember('has_long_leases', 1) end
  if call('EXISTS', STREAM) == 0 then return true end
  local group = call('XINFO', 'GROUPS', STREAM)[1]
  if group then return convert_consumer_group(group[2]) end
  for _ = 1, math.ceil(Items.page() / 64) do
    local entry = visit_entry('-', function(id, facts, record)
      local size, payload, version, time = string.match(facts, '^(%d+) (%S+) (%S+) (%d+)')
      Stream.append(id, size, payload, version, time, record)
    end)
    if not entry then return call('UNLINK', STREAM, FACTS, OBJECT .. 'bundles') end
    call('XDEL', STREAM, entry)
  end
end

-- For an observer, which converts nothing: the id and the record of an item, by default the oldest.
function M.peek(key)
  local found, its_record
  visit_entry(key ~= '' and key or '-', function(id, _, record)
    if not found and (key == '' or key == id) then found, its_record = id, record end
  end)
  return found, its_record
end
