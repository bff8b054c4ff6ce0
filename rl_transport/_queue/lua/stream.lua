-- A queue's stream. An item's id is the first half of its entry's. In each consumer group, what
-- has been read from the stream is pending for `leased` or for `waiting`, and its delivery count
-- is the number of its attempt.

local STREAM = OBJECT .. 'stream'
local FACTS = OBJECT .. 'facts' -- id -> "size payload version time"
local DROPS = OBJECT .. 'drops' -- the latest, as "id version outcome"
local DEAD_LETTERS = OBJECT .. 'dead' -- "id group" -> its place in their order
local DUE = OBJECT .. 'due' -- with pacing: each waiting item's padded id -> its version

local function id_of(entry) return string.sub(entry, 1, -3) end
local function is_paced() return limit('max_lag') and limit('per_version') end
local function add_waiting(group, amount) remember('waiting ' .. group, recall('waiting ' .. group) + amount) end

local facts = {}
local function facts_of(id)
  facts[id] = facts[id] or call('HGET', FACTS, id)
  return string.match(facts[id], '^(%d+) (%S+) (%S+) (%d+)$')
end
local function version_of(id) return tonumber((select(3, facts_of(id)))) end

local function note_drop(id, outcome)
  call('LPUSH', DROPS, id .. ' ' .. select(3, facts_of(id)) .. ' ' .. outcome)
  call('LTRIM', DROPS, 0, 999)
end

local records, attempts = {}, {} -- of what this script has come across

-- Reads on in the stream, and adds the ids to a list.
local function pull(group, consumer, most, ids)
  local reply = call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', most, 'STREAMS', STREAM, '>')
  local entries = reply and reply[1] and reply[1][2] or {}
  for _, entry in ipairs(entries) do
    local id = id_of(entry[1])
    ids[#ids + 1], records[id], attempts[id] = id, entry[2][2], 1
  end
  remember('pulled ' .. group, #entries < most and recall('last') or ids[#ids])
  return ids
end

local function pull_until(group, id)
  local behind = tonumber(id) - recall('pulled ' .. group)
  if behind > 0 then pull(group, 'waiting', behind, {}) end
end

-- The oldest of those that have been read from the stream and wait again.
local function set_aside(group, most)
  local ids = {}
  for i, entry in ipairs(call('XPENDING', STREAM, group, '-', '+', most, 'waiting')) do
    ids[i] = id_of(entry[1])
    attempts[ids[i]] = tonumber(entry[4])
  end
  return ids
end

local function oldest_waiting(group, most)
  local ids = set_aside(group, most)
  return #ids < most and pull(group, 'waiting', most - #ids, ids) or ids
end

-- Its consumer and attempt, or nothing if the group is done with it.
local function pending(group, id)
  pull_until(group, id)
  local entry = call('XPENDING', STREAM, group, id .. '-0', id .. '-0', 1)[1]
  if not entry then return end
  attempts[id] = tonumber(entry[4])
  return entry[2], attempts[id]
end

local function assign(group, id, consumer, attempt)
  call('XCLAIM', STREAM, group, consumer, 0, id .. '-0', 'RETRYCOUNT', attempt, 'FORCE', 'JUSTID')
end

local function entries_of(ids)
  local entries = {}
  for i, id in ipairs(ids) do entries[i] = id .. '-0' end
  return entries
end

local function drop(group, ids, outcome)
  for _, id in ipairs(ids) do note_drop(id, outcome) end
  stock.close(group, ids, false)
  mark(group, ids, outcome)
end

-- Dead letters lie outside the limits, so they have their own. The oldest are given up.
local function dead_letter(group, id)
  remember('letters', recall('letters') + 1)
  call('ZADD', DEAD_LETTERS, state.letters, id .. ' ' .. group)
  drop(group, {id}, DEAD)
  while call('ZCARD', DEAD_LETTERS) > 10000 or counter('dead_letter_bytes') > limit('max_bytes') do
    local oldest, its_group = string.match(call('ZPOPMIN', DEAD_LETTERS)[1], '^(%d+) (.*)$')
    mark(its_group, {oldest}, 'dropped_discarded')
  end
end

local function wait_again(group, id, attempt)
  assign(group, id, 'waiting', attempt)
  add_waiting(group, 1)
  grown[group] = true
  if state.trainer == group and is_paced() and version_of(id) then
    call('ZADD', DUE, int(version_of(id)), pad(id))
  end
end

local group_list
function stock.groups()
  group_list = group_list or split(state.groups or '')
  return group_list
end

local function set_groups(groups)
  group_list = groups
  remember('groups', table.concat(groups, ' '))
end

local function add_group(group)
  if state['waiting ' .. group] then return end
  call('XGROUP', 'CREATE', STREAM, group, '0', 'MKSTREAM')
  set_groups(split((state.groups or '') .. ' ' .. group))
  remember('waiting ' .. group, call('XLEN', STREAM))
  local first = call('XRANGE', STREAM, '-', '+', 'COUNT', 1)[1]
  remember('pulled ' .. group, first and id_of(first[1]) - 1 or recall('last'))
  for _, id in ipairs(call('SMEMBERS', RESTING)) do reclassify(id, marks_of(id)) end
end

stock.item_limit = 'max_items'
function stock.ready(group) return recall('waiting ' .. group) end
function stock.coming() return false end
function stock.size(id) return tonumber((facts_of(id))) end

function stock.present(ids)
  local found = {}
  for i, listed in ipairs(in_pieces('HMGET', FACTS, ids)) do
    if listed then found[#found + 1], facts[ids[i]] = ids[i], listed end
  end
  return found
end

function stock.remove(ids)
  local bytes = 0
  for _, id in ipairs(ids) do
    local size, payload = facts_of(id)
    bytes = bytes + tonumber(size)
    free(payload)
  end
  in_pieces('XDEL', STREAM, entries_of(ids))
  in_pieces('HDEL', FACTS, ids)
  if call('EXISTS', DUE) == 1 then
    for _, id in ipairs(ids) do call('ZREM', DUE, pad(id)) end
  end
  return bytes
end

function stock.close(group, ids, leased)
  for _, id in ipairs(leased and {} or ids) do
    if pending(group, id) == 'waiting' then
      add_waiting(group, -1)
      if state.trainer == group then call('ZREM', DUE, pad(id)) end
    end
  end
  local entries = entries_of(ids)
  for first = 1, #entries, 2000 do
    call('XACK', STREAM, group, unpack(entries, first, math.min(first + 1999, #entries)))
  end
end

function stock.offer(group, ids, failed)
  for _, id in ipairs(ids) do
    local consumer, attempt = pending(group, id)
    if consumer == 'leased' and failed and attempt >= (limit('max_attempts') or math.huge) then
      dead_letter(group, id)
    elseif consumer == 'leased' then
      wait_again(group, id, attempt + (failed and 1 or 0))
    end
  end
  if state.trainer == group then remember('used', math.max(0, recall('used') - #ids)) end
end

function stock.reject(group, id, outcome)
  if outcome == DEAD then dead_letter(group, id) else drop(group, {id}, outcome) end
end

local function record_of(id)
  local entry = not records[id] and call('XRANGE', STREAM, id .. '-0', id .. '-0')[1]
  return records[id] or (entry and entry[2][2]) or false
end

-- The ids, their attempts, and then each record.
function stock.deliver(group, ids)
  local list, tries = {table.concat(ids, ' '), ''}, {}
  for i, id in ipairs(ids) do
    tries[i], list[i + 2] = attempts[id] or select(2, pending(group, id)) or 1, record_of(id)
  end
  list[2] = table.concat(tries, ' ')
  return list
end
