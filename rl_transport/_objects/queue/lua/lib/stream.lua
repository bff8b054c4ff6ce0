-- A queue's items. Their ids count up from 1. Each entry of the stream is a bundle of consecutive items, and the first
-- half of its id is the id of the last of them. It is deleted when all of them have been freed.

local Bundles = require('payload.bundles')
local Pacing = require('delivery.pacing')
local Payloads = require('payload.payloads')
local M = ...

M.STREAM = OBJECT .. 'log' -- the field "f" has "sizes payload version time", and "r" the record
M.MASKS = OBJECT .. 'masks' -- for a bundle that is partly freed: its last id -> a digit for each item, 0 if it is freed

function M.append(last, sizes, payload, version, time, record)
  call('XADD', M.STREAM, int(last) .. '-0', 'f', sizes .. ' ' .. payload .. ' ' .. version .. ' ' .. time, 'r', record)
end

local loaded = {} -- name -> bundle, so that a script has each only once

local function bundles_in(entries)
  local bundles = {}
  for i = 1, #entries do
    local name, fields = string.sub(entries[i][1], 1, -3), entries[i][2]
    if not loaded[name] then
      local last, sizes, payload = tonumber(name), string.match(fields[2], '^(%d+) (%S+)')
      local first = last - Bundles.measure(sizes) + 1
      loaded[name] = {name = name, first = first, last = last, sizes = sizes, payload = payload, fields = fields,
        mask = first < last and state.has_masks and call('HGET', M.MASKS, name)}
    end
    bundles[i] = loaded[name]
  end
  return bundles
end

-- The first bundles that have ids from `id` on.
function M.bundles_from(id, most) return bundles_in(call('XRANGE', M.STREAM, int(id), '+', 'COUNT', int(most))) end

-- The bundles that have ids from `first` to `last`.
function M.between(first, last)
  local bundles = first < last and bundles_in(call('XRANGE', M.STREAM, int(first), int(last))) or {}
  if #bundles == 0 or bundles[#bundles].last < last then
    local beyond = bundles_in(call('XRANGE', M.STREAM, int(last), '+', 'COUNT', '1'))[1]
    if beyond and beyond.first <= last then bundles[#bundles + 1] = beyond end
  end
  return bundles
end

-- The same, if all those items are stored.
function M.intact(first, last)
  local bundles, id = M.between(first, last), first
  for i = 1, #bundles do
    local bundle = bundles[i]
    local freed = bundle.mask and string.find(bundle.mask, '0', id - bundle.first + 1, true)
    if bundle.first > id or (freed and bundle.first + freed - 1 <= last) then return end
    id = bundle.last + 1
  end
  return id > last and bundles or nil
end

local function has(bundle, id) return not bundle.mask or string.byte(bundle.mask, id - bundle.first + 1) == 49 end

local by_id = {} -- for the items that have been looked up: id, as a number -> its bundle, or false

-- Those of the items that are stored. Each run of consecutive ids is looked up at once.
function M.stored_among(ids)
  local found = {}
  for i, text in ipairs(ids) do
    local id = tonumber(text)
    if by_id[id] == nil then
      local last = id
      while tonumber(ids[i + last - id + 1]) == last + 1 do last = last + 1 end
      for each = id, last do by_id[each] = false end
      for _, bundle in ipairs(M.between(id, last)) do
        for each = math.max(id, bundle.first), math.min(last, bundle.last) do by_id[each] = bundle end
      end
    end
    if by_id[id] and has(by_id[id], id) then found[#found + 1] = text end
  end
  return found
end

local function bundle_of(id)
  if not by_id[tonumber(id)] then M.stored_among({id}) end
  return by_id[tonumber(id)]
end

function M.size_of(id) return Bundles.bytes_of(bundle_of(id).sizes, id - bundle_of(id).first, 1) end
function M.version_of(id) return tonumber(string.match(bundle_of(id).fields[2], '^%d+ %S+ (%S+)')) end
function M.time_of(id) return tonumber(string.match(bundle_of(id).fields[2], '^%d+ %S+ %S+ (%d+)')) end

-- The first `most` stored items after the id `after`, and up to `last`. Also returns the id up to which it has looked.
function M.following(after, most, last)
  local ids, width = {}, 1
  last = math.min(last or math.huge, recall('last'))
  while #ids < most and after < last do
    local bundles, before = M.bundles_from(after + 1, width), #ids
    for _, bundle in ipairs(bundles) do
      local id = math.max(after + 1, bundle.first)
      while #ids < most do
        if bundle.mask then
          id = bundle.first + (string.find(bundle.mask, '1', id - bundle.first + 1, true) or math.huge) - 1
        end
        if id > math.min(last, bundle.last) then break end
        ids[#ids + 1], by_id[id], id = int(id), bundle, id + 1
      end
      if #ids == most then return ids, id - 1 end
      after = math.min(last, bundle.last)
    end
    if #bundles < width then return ids, last end
    -- Reads about as many more as it has taken for so many items, but bundles may get much larger at any point.
    width = math.min(8 * width, math.ceil((most - #ids) * width / math.max(1, #ids - before)))
  end
  return ids, after
end

-- A range has the `first` and the `last` of some consecutive items, and their `bundles` from M.intact.
function M.picks_in(range)
  local picks, bundles, first, last = {}, range.bundles, range.first, range.last
  for i = 1, #bundles do
    local bundle = bundles[i]
    local from = math.max(first, bundle.first)
    Bundles.add_pick(picks, bundle.fields[4], from - bundle.first, math.min(last, bundle.last) - from + 1, from, 1)
  end
  return picks
end

-- Calls `visit` for each run of consecutive ids in one bundle, with that, the first id and the last.
local function for_each_run(ids, visit)
  M.stored_among(ids)
  local i = 1
  while i <= #ids do
    local first = tonumber(ids[i])
    local bundle, last = by_id[first] and has(by_id[first], first) and by_id[first], first
    while bundle and last < bundle.last and tonumber(ids[i + 1]) == last + 1 and has(bundle, last + 1) do
      i, last = i + 1, last + 1
    end
    visit(bundle, first, last)
    i = i + 1
  end
end

function M.picks_of(ids)
  local picks = {}
  for_each_run(ids, function(bundle, first, last)
    local position = bundle and first - bundle.first or 0
    Bundles.add_pick(picks, bundle and bundle.fields[4], position, last - first + 1, first, 1)
  end)
  return picks
end

-- Returns the bytes of these items, which must be stored.
local function take_out(bundle, first, last)
  local position, items, size, mask = first - bundle.first, last - first + 1, bundle.last - bundle.first + 1, '0'
  if items < size then
    mask = bundle.mask or string.rep('1', size)
    mask = string.sub(mask, 1, position) .. string.rep('0', items) .. string.sub(mask, position + items + 1)
  end
  local bytes, has_more = Bundles.bytes_of(bundle.sizes, position, items), string.find(mask, '1', 1, true)
  if items < size then Bundles.add_slack(Bundles.slack_from(bundle.sizes, bytes, not has_more)) end
  if has_more then
    call('HSET', M.MASKS, bundle.name, mask)
    if not state.has_masks then remember('has_masks', 1) end -- spares other queues a command
  else
    if bundle.mask then call('HDEL', M.MASKS, bundle.name) end
    call('XDEL', M.STREAM, bundle.name .. '-0')
    Payloads.free(bundle.payload)
  end
  bundle.mask = mask
  return bytes
end

-- These return the bytes that they have freed.
function M.remove_range(range)
  local bytes, bundles, first, last = 0, range.bundles, range.first, range.last
  for i = 1, #bundles do
    bytes = bytes + take_out(bundles[i], math.max(first, bundles[i].first), math.min(last, bundles[i].last))
  end
  return bytes
end

function M.remove(ids)
  local bytes = 0
  for_each_run(ids, function(bundle, first, last) bytes = bytes + (bundle and take_out(bundle, first, last) or 0) end)
  return bytes
end

function M.forget_due(ids)
  local padded = {}
  for i, id in ipairs(Pacing.is_paced() and ids or {}) do padded[i] = pad(id) end
  in_pieces('ZREM', Pacing.DUE, padded)
end
