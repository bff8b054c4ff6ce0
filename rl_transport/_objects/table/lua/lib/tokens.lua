-- Sharing out the oldest units so that each rank stays within `job.max_tokens`.
--
-- `job.pool` has the weights of the units that have no rank yet. `job.shares` has each rank's `loads` and `counts` so
-- far, and `job.rank_of` the rank of each unit that has one.

local Cells = require('table.cells')
local Rows = require('table.rows')
local M = ...

local MOST_IN_POOL = 2 * PAGE
local TOKENS = ':(%d+)%?? ' -- in a cell's word

-- The first of these units' cells whose tokens cannot be counted, as "row:column".
function M.first_uncountable(units, columns)
  for _, unit in ipairs(units) do
    for _, span in ipairs(unit) do
      for _, column in ipairs(columns) do
        local cells = Rows.cells_of(span, column)
        local before = cells and string.match(cells[Cells.WORDS], '^([^?]*)%?')
        if before then return int(span.first + select(2, string.gsub(before, ' ', ''))) .. ':' .. column end
      end
    end
  end
end

-- The summed tokens of a unit's cells. With `sums`, those of each column are also added to it. A cell that cannot be
-- counted weighs its length, which is good enough for balancing.
function M.weigh(unit, columns, sums)
  local weight = 0
  for _, span in ipairs(unit) do
    for i, column in ipairs(columns) do
      local cells, length = Rows.cells_of(span, column), 0
      for tokens in string.gmatch(cells and cells[Cells.WORDS] or '', TOKENS) do length = length + tokens end
      if not span.cells[column] then length = length * span.rows end
      weight = weight + length
      if sums then sums[i] = (sums[i] or 0) + length end
    end
  end
  return weight
end

function M.begin(job, most_units)
  job.pool, job.rank_of, job.weight, job.most_units, job.shares = {}, {}, 0, most_units, {loads = {}, counts = {}}
  for rank = 1, job.ranks do job.shares.loads[rank], job.shares.counts[rank] = 0, 0 end
end

-- A copy of the shares, and a function that puts a weight on the lightest one. That returns its rank, or nothing if the
-- weight does not fit. The ranks that have room for another unit are kept in a heap.
local function try_shares(job)
  local loads, counted, heap = {}, {}, {}
  for rank = 1, job.ranks do
    loads[rank], counted[rank] = job.shares.loads[rank], job.shares.counts[rank]
    if counted[rank] < job.most_units then heap[#heap + 1] = rank end
  end
  local function is_lighter(a, b)
    if loads[a] ~= loads[b] then return loads[a] < loads[b] end
    return counted[a] < counted[b] or (counted[a] == counted[b] and a < b)
  end
  table.sort(heap, is_lighter)

  local function place(weight)
    local rank, at = heap[1], 1
    if not rank or (counted[rank] > 0 and loads[rank] + weight > job.max_tokens) then return end
    loads[rank], counted[rank] = loads[rank] + weight, counted[rank] + 1
    if counted[rank] == job.most_units then
      heap[1] = heap[#heap]
      heap[#heap] = nil
    end
    while true do
      local child = 2 * at + (heap[2 * at + 1] and is_lighter(heap[2 * at + 1], heap[2 * at]) and 1 or 0)
      if not heap[child] or not is_lighter(heap[child], heap[at]) then return rank end
      heap[at], heap[child], at = heap[child], heap[at], child
    end
  end
  return {loads = loads, counts = counted}, place
end

-- Gives ranks to as many of the pool's first units as fit. Placing the heaviest first evens the ranks out, and a binary
-- search finds how many can be placed in that way.
function M.share_out(job)
  local pool, order = job.pool, {}
  for position = 1, #pool do order[position] = position end
  table.sort(order, function(a, b) return pool[a] > pool[b] or (pool[a] == pool[b] and a < b) end)

  local function try(units)
    local ranks, shares, place = {}, try_shares(job)
    spend((#order + job.ranks) / 32)
    for _, position in ipairs(order) do
      if position <= units then
        ranks[position] = place(pool[position])
        if not ranks[position] then return end
      end
    end
    return {shares = shares, place = place, ranks = ranks, units = units}
  end

  local best, too_many = try(#pool), #pool
  best = best or try(0)
  while too_many - best.units > 1 do
    local middle = math.floor((best.units + too_many) / 2)
    local found = try(middle)
    if found then best = found else too_many = middle end
  end
  for position = 1, #pool do
    local rank = best.ranks[position] or best.place(pool[position])
    if not rank then
      job.is_filled = true
      break
    end
    job.rank_of[#job.rank_of + 1] = rank
  end
  job.shares, job.pool = best.shares, {}
end

-- Whether no rank could take another unit, however small.
function M.are_all_full(job)
  for rank, load in ipairs(job.shares.loads) do
    if load < job.max_tokens and job.shares.counts[rank] < job.most_units then return false end
  end
  return true
end

-- Returns whether there are now more units than can fit.
function M.add_units(job, units)
  for _, unit in ipairs(units) do
    local weight = M.weigh(unit, job.token_columns)
    job.pool[#job.pool + 1], job.weight = weight, job.weight + math.min(weight, job.max_tokens)
    if job.weight > job.max_tokens * job.ranks then return true end
  end
  if #job.pool >= MOST_IN_POOL then M.share_out(job) end
  return job.is_filled
end

-- Ranks are told the lengths of each other's rows, so that they can agree on a number of micro-batches without talking.
local MOST_LENGTHS = 32 * PAGE -- an error in lease.py names this number

-- Begins the notes of a take that gets up to so many rows.
function M.begin_notes(job, rows)
  job.tokens, job.lengths = {}, job.ranks > 1 and rows <= MOST_LENGTHS and {} or nil
  for rank = 1, job.ranks do
    job.tokens[rank] = {}
    if job.lengths then job.lengths[rank] = {} end
  end
end

local function lengths_of(span, columns)
  local lengths, shared = {}, 0
  for _, column in ipairs(columns) do
    local cells, row = Rows.cells_of(span, column), 0
    for tokens in string.gmatch(cells and cells[Cells.WORDS] or '', TOKENS) do
      row = row + 1
      if span.cells[column] then lengths[row] = (lengths[row] or 0) + tokens else shared = shared + tokens end
    end
  end
  for row = 1, span.rows do lengths[row] = int((lengths[row] or 0) + shared) end
  return table.concat(lengths, '.')
end

function M.note_unit(job, rank, unit)
  M.weigh(unit, job.token_columns, job.tokens[rank])
  for _, span in ipairs(job.lengths and unit or {}) do
    table.insert(job.lengths[rank], lengths_of(span, job.token_columns))
  end
end

-- The tokens of each column, for each rank and for all together. The latter are followed by "/" and the lengths of its
-- rows for each rank.
function M.notes(job)
  local notes, totals, lengths = {}, {}, {}
  for rank, sums in ipairs(job.tokens) do
    local words = {}
    for i = 1, #job.token_columns do words[i], totals[i] = int(sums[i] or 0), int((totals[i] or 0) + (sums[i] or 0)) end
    notes[rank], lengths[rank] = table.concat(words, ':'), job.lengths and '/' .. table.concat(job.lengths[rank], '.')
  end
  notes.common = table.concat(totals, ':') .. table.concat(lengths)
  return notes
end
