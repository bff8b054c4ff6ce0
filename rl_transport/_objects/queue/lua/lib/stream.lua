-- A queue's items. Their ids count up from 1. An entry of the stream holds the records of
-- consecutive items, and the first half of its id is the id of the last of them.

local M = ...

M.STREAM = OBJECT .. 'stream'
M.FACTS = OBJECT .. 'facts' -- id -> "size payload version time", and its entry if that has a later id
M.DUE = OBJECT .. 'due' -- with pacing: each waiting item's padded id -> its version

function M.is_paced() return limit('max_lag') and limit('per_version') end

-- The ids of the first and the last record of an entry, as numbers.
function M.bounds_of(entry)
  local last = tonumber(string.sub(entry[1], 1, -3))
  return last - #entry[2] / 2 + 1, last
end

function M.entry_from(id) return call('XRANGE', M.STREAM, int(id), '+', 'COUNT', 1)[1] end

local facts = {}
function M.facts_of(id)
  facts[id] = facts[id] or call('HGET', M.FACTS, id)
  local size, payload, version, time, entry = string.match(facts[id], '^(%d+) (%S+) (%S+) (%d+) ?(.*)$')
  return tonumber(size), payload, tonumber(version), time, entry
end
function M.version_of(id) return (select(3, M.facts_of(id))) end
function M.time_of(id) return tonumber((select(4, M.facts_of(id)))) end

-- Those of the items that are stored.
function M.stored_among(ids)
  local found = {}
  for i, text in ipairs(in_pieces('HMGET', M.FACTS, ids)) do
    if text then found[#found + 1], facts[ids[i]] = ids[i], text end
  end
  return found
end

-- The first `most` stored items after the id `after`, and up to `last`. Also returns the id up to
-- which it has looked.
function M.following(after, most, last)
  local ids, width = {}, most
  last = math.min(last or math.huge, recall('last'))
  while #ids < most and after < last do
    local window = {}
    for i = 1, math.min(width, most - #ids, last - after) do window[i] = int(after + i) end
    local found = M.stored_among(window)
    for _, id in ipairs(found) do ids[#ids + 1] = id end
    after, width = after + #window, 2 * #window
    if #found < #window then -- a gap can be millions of ids wide, so the stream says where it ends
      local entry = M.entry_from(after + 1)
      if not entry then return ids, last end
      local first, final = M.bounds_of(entry)
      after = math.min(last, math.max(after, first - 1))
      width = final - after
    end
  end
  return ids, after
end

-- The record of each item, or false if it has none.
function M.records_of(ids)
  local found, records, numbers = {}, {}, {}
  local function note(entry)
    local first, last = M.bounds_of(entry)
    for id = first, last do found[id] = entry[2][2 * (id - first + 1)] end
  end
  for i, id in ipairs(ids) do numbers[i] = tonumber(id) end
  for i, id in ipairs(numbers) do
    if not found[id] then
      local ahead = 0 -- consecutive items are read with one command
      while numbers[i + ahead + 1] == id + ahead + 1 do ahead = ahead + 1 end
      for _, entry in ipairs(call('XRANGE', M.STREAM, ids[i], ids[i + ahead])) do note(entry) end
      local beyond = not found[id + ahead] and M.entry_from(id + ahead)
      if beyond then note(beyond) end
    end
    records[i] = found[id] or false
  end
  return records
end

function M.forget_due(ids)
  local padded = {}
  for i, id in ipairs(M.is_paced() and ids or {}) do padded[i] = pad(id) end
  in_pieces('ZREM', M.DUE, padded)
end
