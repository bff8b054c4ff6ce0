-- Which bundles hold each number. What is `listed` for a number is its parts, each as "worker agent bundle;".
--
-- A bundle of one worker's consecutive numbers is listed once, as a range. Any other number is a single. So is one that
-- has gained or lost a part while it was in a range. No number is both.

local Current = require('episodes.current')
local M = ...

M.SINGLES = OBJECT .. 'index' -- padded number -> listed
-- All ranges have the same stride. They lie in blocks of BLOCK numbers at that distance, so that a number's place is
-- found by arithmetic. A block's first number -> a cell for each of its numbers, a semicolon, and for each range its
-- letter and what is listed. A cell is its range's letter, or a dot: "..AAAABBB;A0 cat 7;B0 cat 9;".
M.BLOCKS = OBJECT .. 'blocks'
local BLOCK, LETTERS = 64, 26
local EMPTY = string.rep('.', BLOCK) .. ';'
-- Shorter bundles are listed as singles, or a block would soon run out of letters.
local SHORTEST = 4

local stride = recall('stride') -- 0 if there has been no range
local blocks, changed = {}, {} -- by first number

function M.numbers(first, last, its_stride)
  local numbers, format = {}, string.format
  for i = 1, (last - first) / its_stride + 1 do numbers[i] = format('%015d', first + (i - 1) * its_stride) end
  return numbers
end

-- The first number of its block, and its cell.
local function place_of(number)
  local before = math.floor(number / stride) % BLOCK
  return number - before * stride, before + 1
end

-- The cells of the numbers from `first`, by the stride, up to `last`. Adds a span of cells for each block.
local function add_spans(spans, first, last)
  while first <= last do
    local start, cell = place_of(first)
    local last_cell = math.min(BLOCK, cell + math.floor((last - first) / stride))
    spans[#spans + 1], first = {start = start, cell = cell, last_cell = last_cell}, start + BLOCK * stride
  end
  return spans
end

local function load_blocks(spans)
  local starts, fields = {}, {}
  for _, span in ipairs(spans) do
    local start = span.start
    if not blocks[start] then starts[#starts + 1], fields[#fields + 1], blocks[start] = start, int(start), EMPTY end
  end
  for i, block in ipairs(in_pieces('HMGET', M.BLOCKS, fields)) do blocks[starts[i]] = block or EMPTY end
  return spans
end

local function fill_cells(start, cell, last_cell, letter)
  local block, cells = blocks[start], string.rep(letter, last_cell - cell + 1)
  blocks[start], changed[start] = string.sub(block, 1, cell - 1) .. cells .. string.sub(block, last_cell + 1), true
end

local function save_blocks()
  local stored, deleted = {}, {}
  for start in pairs(changed) do
    if string.sub(blocks[start], 1, #EMPTY) == EMPTY then
      deleted[#deleted + 1], blocks[start] = int(start), EMPTY
    else
      stored[#stored + 1], stored[#stored + 2] = int(start), blocks[start]
    end
  end
  changed = {}
  in_pieces('HSET', M.BLOCKS, stored)
  in_pieces('HDEL', M.BLOCKS, deleted)
end

local function listed_in(block, cell)
  local letter = string.sub(block, cell, cell)
  return letter ~= '.' and string.match(block, ';' .. letter .. '([^;]+;)')
end

local function listed_in_range(number)
  if stride == 0 then return false end
  local start, cell = place_of(number + 0)
  blocks[start] = blocks[start] or call('HGET', M.BLOCKS, int(start)) or EMPTY
  return listed_in(blocks[start], cell)
end

-- For a padded number. False if nothing is stored.
function M.listed_at(number) return call('HGET', M.SINGLES, number) or listed_in_range(number) end

-- The same for each of several.
function M.listed(numbers)
  local listed, spans = in_pieces('HMGET', M.SINGLES, numbers), {}
  if stride == 0 then return listed end
  for i = 1, #numbers do
    local start = not listed[i] and place_of(numbers[i] + 0)
    if start and not (#spans > 0 and spans[#spans].start == start) then spans[#spans + 1] = {start = start} end
  end
  load_blocks(spans)
  for i = 1, #numbers do listed[i] = listed[i] or listed_in_range(numbers[i]) end
  return listed
end

-- A stretch is a single, or a number in a range with those that follow it in that range and block. Stretches come as
-- three lists: their first `numbers`, what is `listed` for them, and their `lengths`. `total` adds up the lengths.
local function no_stretches() return {numbers = {}, listed = {}, lengths = {}, total = 0} end

local function add_stretch(found, number, listed, length)
  local at = #found.numbers + 1
  found.numbers[at], found.listed[at], found.lengths[at], found.total = number, listed, length, found.total + length
end

local function add_each(found, numbers, listed)
  for i = 1, #numbers do
    if listed[i] then add_stretch(found, numbers[i], listed[i], 1) end
  end
  return found
end

-- What is stored of some padded numbers, as stretches.
function M.among(numbers) return add_each(no_stretches(), numbers, M.listed(numbers)) end

-- What is stored from `first` to `last`, as stretches in no order.
function M.between(first, last)
  local found, spans = no_stretches(), {}
  for number = first, math.min(last, first + stride - 1) do add_spans(spans, number, last) end
  for _, span in ipairs(load_blocks(spans)) do
    local block, cell = blocks[span.start], span.cell
    while cell <= span.last_cell do
      local listed, another = listed_in(block, cell), '[^' .. string.sub(block, cell, cell) .. ']'
      local beyond = math.min((string.find(block, another, cell)), span.last_cell + 1)
      if listed then add_stretch(found, span.start + (cell - 1) * stride, listed, beyond - cell) end
      cell = beyond
    end
  end
  local numbers = found.total <= last - first and M.numbers(first, last, 1) or {}
  return add_each(found, numbers, in_pieces('HMGET', M.SINGLES, numbers))
end

-- Takes out stretches that this script has found.
function M.remove(found)
  local singles = {}
  for i, number in ipairs(found.numbers) do
    local start, cell
    if stride > 0 then start, cell = place_of(number + 0) end
    if start and blocks[start] and string.sub(blocks[start], cell, cell) ~= '.' then
      fill_cells(start, cell, cell + found.lengths[i] - 1, '.')
    else
      singles[#singles + 1] = number
    end
  end
  save_blocks()
  in_pieces('HDEL', M.SINGLES, singles)
end

-- Changes what is listed for one padded number. With '', nothing is.
function M.set(number, listed)
  if listed_in_range(number) or listed == '' then M.remove({numbers = {number}, lengths = {1}}) end
  if listed ~= '' then call('HSET', M.SINGLES, number, listed) end
end

-- For padded numbers of which none is listed.
function M.add_singles(numbers, listed)
  local fields = {}
  for i = 1, #numbers do fields[2 * i - 1], fields[2 * i] = numbers[i], listed end
  in_pieces('HSET', M.SINGLES, fields)
end

function M.makes_a_range(its_stride, items) return its_stride == Current.num_workers and items >= SHORTEST end

local function ranges_in(block) return select(2, string.gsub(block, ';', '')) - 1 end

-- Whether none of a range's numbers is listed, and the blocks can take it.
function M.has_place_for(first, last, its_stride)
  if its_stride ~= stride and call('EXISTS', M.BLOCKS) == 1 then return false end
  for _, span in ipairs(its_stride == stride and load_blocks(add_spans({}, first, last)) or {}) do
    local block = blocks[span.start]
    if string.find(block, '[^.]', span.cell) <= span.last_cell or ranges_in(block) == LETTERS then return false end
  end
  local singles = call('EXISTS', M.SINGLES) == 1 and M.numbers(first, last, its_stride) or {}
  for _, listed in ipairs(in_pieces('HMGET', M.SINGLES, singles)) do
    if listed then return false end
  end
  return true
end

function M.add_range(first, last, its_stride, listed)
  if its_stride ~= stride then remember('stride', its_stride) end
  stride = its_stride
  for _, span in ipairs(load_blocks(add_spans({}, first, last))) do
    local letter = string.char(string.byte('A') + ranges_in(blocks[span.start]))
    blocks[span.start] = blocks[span.start] .. letter .. listed
    fill_cells(span.start, span.cell, span.last_cell, letter)
  end
  save_blocks()
end

-- Adds the padded numbers that a block has.
local function add_numbers(numbers, start, block)
  for cell in string.gmatch(string.sub(block, 1, BLOCK), '()%u') do
    numbers[#numbers + 1] = pad(start + (cell - 1) * stride)
  end
  return numbers
end

-- Lists the numbers of some block as singles. Returns false if there is no block.
function M.split_a_block()
  local start, singles = call('HRANDFIELD', M.BLOCKS), {}
  if not start then return false end
  local found = M.among(add_numbers({}, start + 0, call('HGET', M.BLOCKS, start)))
  for i, number in ipairs(found.numbers) do singles[2 * i - 1], singles[2 * i] = number, found.listed[i] end
  M.remove(found)
  in_pieces('HSET', M.SINGLES, singles)
  spend(BLOCK)
  return true
end

-- The next cursor and a page of stored numbers, as SCAN gives them. A number can only go from a range to the singles,
-- so those come last, under cursors that start with "s".
function M.scan(cursor)
  local numbers, of_singles = {}, string.match(cursor, '^s(%d+)')
  if of_singles then
    local page = call('HSCAN', M.SINGLES, of_singles, 'COUNT', PAGE)
    for i = 1, #page[2] / 2 do numbers[i] = page[2][2 * i - 1] end
    return page[1] == '0' and '0' or 's' .. page[1], numbers
  end
  local page = call('HSCAN', M.BLOCKS, cursor, 'COUNT', math.ceil(PAGE / BLOCK))
  for i = 1, #page[2], 2 do add_numbers(numbers, page[2][i] + 0, page[2][i + 1]) end
  return page[1] == '0' and 's0' or page[1], numbers
end
