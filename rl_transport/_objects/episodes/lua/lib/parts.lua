-- What is stored. A part is one agent's episode, and lies in a bundle. The parts in a bundle have evenly spaced
-- numbers, and all have the same text in the index, so most work is done once for a run of them.

local Bundles = require('payload.bundles')
local Current = require('episodes.current')
local Index = require('episodes.index')
local Payloads = require('payload.payloads')
local M = ...

-- A bundle's id -> "left first stride payload sizes steps", where `left` of its parts are still stored, and `steps` has
-- those of each, or is "-". Ids start with a number that grows. "r" and the id -> the record.
M.BUNDLES = OBJECT .. 'sent'

function M.unfinished(worker) return OBJECT .. 'unfinished:' .. worker end

local parsed = {}
function M.parts_of(listed)
  listed = listed or ''
  if not parsed[listed] then
    local parts = {}
    for text, worker, agent, bundle in string.gmatch(listed, '((%d+) (%S+) ([^ ;]+);)') do
      parts[#parts + 1] = {text = text, worker = worker, agent = agent, bundle = bundle}
    end
    parsed[listed] = parts
  end
  return parsed[listed]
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

-- Whether a number for which this is `listed` needs no more from a worker's agent.
function M.is_played(listed, worker, agent)
  local parts = M.parts_of(listed)
  return M.part_of(parts, worker, agent) or M.whole(parts)
end

function M.stored_parts(number) return M.parts_of(Index.listed_at(number)) end

-- The part of each of the index's stretches, if each has just one, which is a whole episode.
function M.sole_parts(found)
  local sole, agent = {}, #Current.needed == 1 and Current.needed[1]
  for i, listed in ipairs(found.listed) do
    local parts = M.parts_of(listed)
    if #parts ~= 1 or parts[1].agent ~= agent then return end
    sole[i] = parts[1]
  end
  return sole
end

-- Stores a bundle of the `publisher`, which is "worker agent". Returns the index's text for its parts.
function M.add_bundle(publisher, bundle, location, record, steps)
  local items, bytes = bundle.items, bundle.bytes
  remember('entry', recall('entry') + 1)
  local payload = Payloads.adopt(location, bytes, items)
  local facts = string.format('%d %s %d %s ', items, bundle.number, bundle.stride, payload)
  call('HSET', M.BUNDLES, state.entry, facts .. bundle.sizes .. ' ' .. steps, 'r' .. state.entry, record)
  count('items', items)
  count('bytes', bytes)
  return publisher .. ' ' .. state.entry .. ';'
end

local loaded = {} -- id -> bundle

local function load_bundles(parts)
  local ids = {}
  for i = 1, #parts do
    local id = parts[i].bundle
    if loaded[id] == nil then ids[#ids + 1], loaded[id] = id, false end
  end
  for i, facts in ipairs(in_pieces('HMGET', M.BUNDLES, ids)) do
    -- If somebody has deleted a bundle, its parts count as missing their record. Only ranges then need a stride.
    local left, others, first, stride, payload, sizes, steps =
      string.match(facts or '0 0 0 - 0 -', '^(%d+)( (%d+) (%d+) (%S+) (%d+) (%S+))$')
    loaded[ids[i]] = {id = ids[i], left = tonumber(left), first = tonumber(first), payload = payload, sizes = sizes,
      stride = facts and tonumber(stride) or recall('stride'), steps = steps, others = others, is_missing = not facts}
  end
end

-- Joins parts into runs, each a bundle, a position in it, how many parts, and the first one's number. With `lengths`,
-- each part stands for a stretch of so many.
local function runs_of(numbers, parts, lengths)
  load_bundles(parts)
  local runs = {}
  for i = 1, #parts do
    local bundle, number, length = loaded[parts[i].bundle], tonumber(numbers[i]), lengths and lengths[i] or 1
    local run = bundle.latest_run
    if run and run.list == runs and number == run.number + run.parts * bundle.stride then
      run.parts = run.parts + length
    else
      local position = bundle.stride > 0 and not bundle.is_missing and (number - bundle.first) / bundle.stride or 0
      bundle.latest_run = {bundle = bundle, position = position, parts = length, number = number, list = runs}
      runs[#runs + 1] = bundle.latest_run
    end
  end
  return runs
end

-- For a reader. `parts` are those of one agent, with the numbers in the same order.
function M.picks_of(numbers, parts, lengths)
  local runs, fields, picks = runs_of(numbers, parts, lengths), {}, {}
  for i = 1, #runs do fields[i] = 'r' .. runs[i].bundle.id end
  for i, record in ipairs(in_pieces('HMGET', M.BUNDLES, fields)) do
    local run, bundle = runs[i], runs[i].bundle
    Bundles.add_pick(picks, not bundle.is_missing and record, run.position, run.parts, run.number, bundle.stride)
  end
  return picks
end

-- The picks of each needed agent, given the whole set of parts for each number.
function M.picks_by_agent(numbers, sets)
  local picks = {}
  for agent = 1, math.max(1, #Current.needed) do
    local parts = {}
    for i = 1, #sets do parts[i] = sets[i][agent] end
    picks[agent] = M.picks_of(numbers, parts)
  end
  return picks
end

-- Nil if the part was stored without them.
function M.steps_of(number, part)
  local run = runs_of({number}, {part})[1]
  run.bundle.each_steps = run.bundle.each_steps or split(run.bundle.steps)
  return tonumber(run.bundle.each_steps[run.position + 1])
end

-- Frees parts. The caller takes them out of the index.
function M.remove(numbers, parts, outcome, lengths)
  local changed, stored, deleted, items, bytes, slack = {}, {}, {}, 0, 0, 0
  for _, run in ipairs(runs_of(numbers, parts, lengths)) do
    local bundle, its_bytes = run.bundle, Bundles.bytes_of(run.bundle.sizes, run.position, run.parts)
    changed[bundle], bundle.left, items, bytes = true, bundle.left - run.parts, items + run.parts, bytes + its_bytes
    slack = slack + Bundles.slack_from(bundle.sizes, its_bytes, bundle.left == 0)
  end
  for bundle in pairs(changed) do
    if bundle.left > 0 then
      stored[#stored + 1], stored[#stored + 2] = bundle.id, bundle.left .. bundle.others
    else
      deleted[#deleted + 1], deleted[#deleted + 2] = bundle.id, 'r' .. bundle.id
      Payloads.free(bundle.payload)
    end
  end
  if items == 0 then return end
  in_pieces('HDEL', M.BUNDLES, deleted)
  in_pieces('HSET', M.BUNDLES, stored)
  Bundles.add_slack(slack)
  count('bytes', -bytes)
  count('items', -items)
  count(outcome, items)
end

-- Removes the parts of a number that are one worker's (`mine`), or those that are not.
function M.remove_parts(number, worker, mine, outcome)
  local kept, removed = {}, {}
  for _, part in ipairs(M.stored_parts(number)) do
    if (part.worker == worker) == mine then removed[#removed + 1] = part else kept[#kept + 1] = part.text end
  end
  if #removed > 0 then Index.set(number, table.concat(kept)) end
  for _, part in ipairs(removed) do
    M.remove({number}, {part}, outcome)
    call('SREM', M.unfinished(part.worker), number)
  end
end

M.CURSORS = OBJECT .. 'cursors' -- "worker agent" -> number
M.NAMED = OBJECT .. 'named' -- owner -> the highest of its numbers that a store has named
