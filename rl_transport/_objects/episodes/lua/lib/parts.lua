-- What is stored. A part is one agent's episode. Its record lies in its worker's stream, and its
-- `entry` is the id of a stream entry, followed by "/2" for the second record in that, and so on.

local Bundles = require('payload.bundles')
local Current = require('episodes.current')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local M = ...

M.INDEX = OBJECT .. 'index' -- number -> its parts, each "worker agent entry size steps payload;"
local PART = '(%d+) (%S+) (%S+) (%d+) (%S+) ([^;]+);'
M.ONLY_PART, M.NONE = '^' .. PART .. '$', {}

function M.stream(worker) return OBJECT .. 'stream:' .. worker end
function M.unfinished(worker) return OBJECT .. 'unfinished:' .. worker end

function M.parts_of(listed)
  local parts = {}
  for worker, agent, entry, size, steps, payload in string.gmatch(listed or '', PART) do
    parts[#parts + 1] = {worker = worker, agent = agent, entry = entry, size = size, steps = steps,
      payload = payload}
  end
  return parts
end

function M.part_of(parts, worker, agent)
  for _, part in ipairs(parts) do
    if part.worker == worker and part.agent == agent then return part end
  end
end

-- The first complete set of one worker's parts, in the order of the needed agents.
function M.whole(parts)
  if #parts == 1 and #Current.needed == 1 then return parts[1].agent == Current.needed[1] and parts or nil end
  for _, first in ipairs(parts) do
    if first.agent == Current.needed[1] then
      local set = {first}
      for i = 2, #Current.needed do
        set[i] = M.part_of(parts, first.worker, Current.needed[i])
        if not set[i] then set = nil break end
      end
      if set then return set end
    end
  end
end

function M.stored_parts(number) return M.parts_of(call('HGET', M.INDEX, number)) end

function M.parse_entry(entry)
  local id, position = string.match(entry, '^([^/]+)/?(%d*)$')
  return id, tonumber(position) or 1
end

local released = {} -- worker -> entry id -> how many of its records have been freed
function at_end.object()
  for worker, entries in pairs(released) do Bundles.release_records(M.stream(worker), entries) end
  released = {}
end

function M.remove_entry(worker, entry, size, payload, outcome)
  local id, entries = string.match(entry, '^[^/]+'), released[worker] or {}
  released[worker], entries[id] = entries, (entries[id] or 0) + 1
  if payload ~= '-' then Payloads.free(payload) end
  count('items', -1)
  count('bytes', -size)
  count(outcome, 1)
end

function M.remove_part(part, outcome) M.remove_entry(part.worker, part.entry, part.size, part.payload, outcome) end

-- Removes the parts of a number that are one worker's (`mine`), or those that are not.
function M.remove_parts(number, worker, mine, outcome)
  local kept = {}
  for _, part in ipairs(M.stored_parts(number)) do
    if (part.worker == worker) == mine then
      M.remove_part(part, outcome)
      call('SREM', M.unfinished(part.worker), number)
    else
      kept[#kept + 1] = table.concat(
        {part.worker, part.agent, part.entry, part.size, part.steps, part.payload}, ' ') .. ';'
    end
  end
  if #kept > 0 then call('HSET', M.INDEX, number, table.concat(kept)) else call('HDEL', M.INDEX, number) end
end

M.CURSORS = OBJECT .. 'cursors' -- "worker agent" -> number
M.NAMED = OBJECT .. 'named' -- owner -> the highest of its numbers that a store has named

-- A worker's lowest own number that is neither freed nor stored, from `from` on, and true. If this
-- script has done enough before it is found: the number to go on from, and false.
function M.next_number(worker, agent, from)
  local number, index = from, tonumber(worker)
  while true do
    number = number + (index - number) % Current.num_workers
    local last = Ranges.freed_until(number)
    if not last then
      local parts = M.stored_parts(pad(number))
      if not (M.part_of(parts, worker, agent) or M.whole(parts)) then return number, true end
    end
    number = (last or number) + 1
    spend(1)
    if work_left <= -PAGE then return number, false end
  end
end

-- The record of each part, or false if it has none. A worker's records usually lie in the order in
-- which they are asked for, so its stream is read ahead. Records that are scattered over many bundles
-- are too much for one script, so it may stop after any whole episode.
function M.records_of(parts)
  local records, found, last, most, read = {}, {}, {}, {}, 0
  for _, part in ipairs(parts) do last[part.worker], most[part.worker] = part, (most[part.worker] or 0) + 1 end
  local function read_entries(worker, from, to, count)
    for _, entry in ipairs(call('XRANGE', M.stream(worker), from, to, 'COUNT', count)) do
      found[worker][entry[1]], read = entry[2], read + #entry[2] / 2
    end
  end
  for i, part in ipairs(parts) do
    if read > 4 * PAGE and i > 1 and (i - 1) % #Current.needed == 0 then break end
    local worker, id, position = part.worker, M.parse_entry(part.entry)
    found[worker] = found[worker] or {}
    if not found[worker][id] then
      read_entries(worker, id, (M.parse_entry(last[worker].entry)), math.min(most[worker], 32))
      most[worker] = math.ceil(most[worker] / 2)
    end
    if not found[worker][id] then read_entries(worker, id, id, 1) end
    records[i] = (found[worker][id] or M.NONE)[2 * position] or false
  end
  return records
end
