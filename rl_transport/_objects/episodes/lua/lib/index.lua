-- Which bundles hold each number. What is `listed` for a number is its parts, each as "worker agent bundle;".
--
-- A bundle of one worker's consecutive numbers is listed as a range. Freeing some of it changes nothing here: a freed
-- number is no longer listed, and the range goes with the bundle. If anything else happens to one of its numbers, the
-- ranges around that are split into singles. No number is in a range and a single at once.

local Current = require('episodes.current')
local Ranges = require('delivery.ranges')
local M = ...

M.SINGLES = OBJECT .. 'index' -- padded number -> listed
-- All ranges have the same stride, `state.stride`. A block is BLOCK numbers at that distance, so a number's block is
-- found by arithmetic. A block's first number -> the ranges in it, each "first last listed" and cut off at its ends.
M.BLOCKS = OBJECT .. 'blocks'
local BLOCK = 64
-- Shorter bundles are listed as singles, which keeps a block quick to read.
local SHORTEST = 8

function M.numbers(first, last, stride)
  local numbers, format = {}, string.format
  for i = 1, (last - first) / stride + 1 do numbers[i] = format('%015d', first + (i - 1) * stride) end
  return numbers
end

local blocks = {} -- first number -> ranges

local function block_of(number) return number - math.floor(number / state.stride) % BLOCK * state.stride end

local function note_block(start, text)
  local ranges = {}
  for first, last, listed in string.gmatch(text or '', '(%d+) (%d+) ([^;]+;)') do
    ranges[#ranges + 1] = {first = first + 0, last = last + 0, listed = listed}
  end
  blocks[start] = ranges
  return ranges
end

local function load_blocks(starts)
  local unknown, fields = {}, {}
  for _, start in ipairs(starts) do
    if not blocks[start] then unknown[#unknown + 1], fields[#fields + 1], blocks[start] = start, int(start), true end
  end
  for i, text in ipairs(in_pieces('HMGET', M.BLOCKS, fields)) do note_block(unknown[i], text) end
  return starts
end

local function save_blocks(starts)
  local stored, deleted = {}, {}
  for _, start in ipairs(starts) do
    local text = ''
    for _, range in ipairs(blocks[start]) do
      text = text .. string.format('%d %d ', range.first, range.last) .. range.listed
    end
    if text == '' then
      deleted[#deleted + 1] = int(start)
    else
      stored[#stored + 1], stored[#stored + 2] = int(start), text
    end
  end
  in_pieces('HSET', M.BLOCKS, stored)
  in_pieces('HDEL', M.BLOCKS, deleted)
end

-- Adds to `starts` those of the blocks that a range would lie in.
local function add_blocks(starts, first, last)
  for start = block_of(first), last, BLOCK * state.stride do starts[#starts + 1] = start end
  return starts
end

local function listed_in_range(number)
  local start = block_of(number)
  for _, range in ipairs(blocks[start] or note_block(start, call('HGET', M.BLOCKS, int(start)))) do
    if number >= range.first and number <= range.last then return not Ranges.freed_until(number) and range.listed end
  end
  return false
end

-- For a padded number. False if nothing is stored.
function M.listed_at(number) return call('HGET', M.SINGLES, number) or state.stride and listed_in_range(number + 0) end

-- The same for each of several.
function M.listed(numbers)
  local listed = in_pieces('HMGET', M.SINGLES, numbers)
  if not state.stride then return listed end
  local starts = {}
  for i = 1, #numbers do
    if not listed[i] then starts[#starts + 1] = block_of(numbers[i] + 0) end
  end
  load_blocks(starts)
  for i = 1, #numbers do listed[i] = listed[i] or listed_in_range(numbers[i] + 0) end
  return listed
end

-- What is stored from `first` to `last`, of which none may be freed. Returns three lists: numbers, what is listed for
-- each and, where a range begins, its length. Then follows how many numbers that makes.
function M.between(first, last)
  local numbers, listed, lengths, total, stride, starts = {}, {}, {}, 0, recall('stride'), {}
  for number = first, math.min(last, first + stride - 1) do add_blocks(starts, number, last) end
  for _, start in ipairs(load_blocks(starts)) do
    for _, range in ipairs(blocks[start]) do
      local from = math.max(range.first, first + (start - first) % stride)
      local length, at = math.floor((math.min(range.last, last) - from) / stride) + 1, #numbers + 1
      if length > 0 then numbers[at], listed[at], lengths[at], total = from, range.listed, length, total + length end
    end
  end
  local asked = total <= last - first and M.numbers(first, last, 1) or {}
  for i, text in ipairs(in_pieces('HMGET', M.SINGLES, asked)) do
    local at = #numbers + 1
    if text then numbers[at], listed[at], total = asked[i], text, total + 1 end
  end
  return numbers, listed, lengths, total
end

function M.is_range(stride, items) return stride == Current.num_workers and items >= SHORTEST end

-- Whether a range can be listed. None of its numbers may be listed or freed.
function M.has_place_for(first, last, stride)
  if stride ~= recall('stride') then
    if call('EXISTS', M.BLOCKS) == 1 then return false end
    blocks = {}
    remember('stride', stride)
  end
  for number = first, Ranges.has_freed(first, last) and last or -1, stride do
    if Ranges.freed_until(number) then return false end
  end
  for _, start in ipairs(load_blocks(add_blocks({}, first, last))) do
    for _, range in ipairs(blocks[start]) do
      if range.first <= last and range.last >= first then return false end
    end
  end
  local singles = call('EXISTS', M.SINGLES) == 1 and M.numbers(first, last, stride) or {}
  for _, text in ipairs(in_pieces('HMGET', M.SINGLES, singles)) do
    if text then return false end
  end
  return true
end

function M.add_range(first, last, listed)
  local starts = load_blocks(add_blocks({}, first, last))
  for _, start in ipairs(starts) do
    local block_last = start + (BLOCK - 1) * state.stride
    table.insert(blocks[start], {first = math.max(first, start), last = math.min(last, block_last), listed = listed})
  end
  save_blocks(starts)
end

-- For bundles that have lost their last part. Each has its `first` number, `stride`, `items` and what was `listed`.
function M.remove_ranges(bundles)
  local starts, ended = {}, {}
  for _, bundle in ipairs(bundles) do
    if bundle.items >= SHORTEST and bundle.stride == recall('stride') then
      ended[bundle.listed] = add_blocks(starts, bundle.first, bundle.first + (bundle.items - 1) * bundle.stride)
    end
  end
  for _, start in ipairs(load_blocks(starts)) do
    local ranges = blocks[start]
    for i = #ranges, 1, -1 do
      if ended[ranges[i].listed] then table.remove(ranges, i) end
    end
  end
  save_blocks(starts)
end

-- The numbers in a block that are not freed, each followed by what is listed for it.
local function singles_of(ranges)
  local singles = {}
  for _, range in ipairs(ranges) do
    for number = range.first, range.last, recall('stride') do
      local at = #singles
      if not Ranges.freed_until(number) then singles[at + 1], singles[at + 2] = pad(number), range.listed end
    end
  end
  spend(#singles / 2)
  return singles
end

local function split_block(start)
  load_blocks({start})
  in_pieces('HSET', M.SINGLES, singles_of(blocks[start]))
  blocks[start] = {}
  save_blocks({start})
end

-- Returns whether there was a block to split.
function M.split_any_block()
  local start = call('HRANDFIELD', M.BLOCKS)
  if start then split_block(start + 0) end
  return start
end

-- Changes what is listed for one padded number. With '', nothing is.
function M.set(number, listed)
  if state.stride and listed_in_range(number + 0) then split_block(block_of(number + 0)) end
  if listed == '' then call('HDEL', M.SINGLES, number) else call('HSET', M.SINGLES, number, listed) end
end

-- The next cursor and a page of stored numbers, as SCAN gives them. A number can only go from a range to the singles,
-- so those come last, under cursors that start with "s".
M.FIRST_CURSORS = {'0', 's0'}
function M.scan(cursor)
  local numbers, of_singles = {}, string.match(cursor, '^s(%d+)')
  local page = call('HSCAN', of_singles and M.SINGLES or M.BLOCKS, of_singles or cursor, 'COUNT',
    of_singles and PAGE or PAGE / BLOCK)
  for i = 1, #page[2], 2 do
    local singles = of_singles and {page[2][i]} or singles_of(note_block(page[2][i] + 0, page[2][i + 1]))
    for at = 1, #singles, 2 do numbers[#numbers + 1] = singles[at] end
  end
  if of_singles then return page[1] == '0' and '0' or 's' .. page[1], numbers end
  return page[1] == '0' and 's0' or page[1], numbers
end
