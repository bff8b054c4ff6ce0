-- The job behind write.lua. It goes through its entries twice, first to check them and then to store them. A cell costs
-- much less than loading a span, so a script that has used up its work still continues with spans that it has loaded.

local Budget = require('delivery.budget')
local Cells = require('table.cells')
local Ending = require('delivery.ending')
local Guard = require('table.guard')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local Writers = require('delivery.writers')
local M = ...

local RUN_OF_CELLS = '(%d+) (%d+) (%a+) ([^;]*);'
local MOST_CELLS = 8 * PAGE

local function is_loaded(job, row)
  local group = Rows.groups[Rows.number_at(row)]
  if job.phase == 'check' then return group ~= nil end
  local span = group and Rows.span_at(row)
  return span and span.is_written
end

-- Calls `visit` with the job and each of the next entries. Returns whether they were the last.
local function visit_entries(job, visit)
  local cells = 0
  while job.at < job.size do
    local words = Jobs.input_at(job, job.at, 6)
    if cells > MOST_CELLS
      or (cells > 0 and work_left <= 0 and not is_loaded(job, string.match(words[5], '%d+') + 0)) then
      spend(PAGE)
      return false
    end
    cells = cells + visit(job, words) + 3 + #words[3] / 512
    job.at = job.at + 6
  end
  job.at = 0
  return true
end

-- Whether a span can take cells: it is stored, and some stage needs it.
-- A write that only adds groups knows those that it has created itself by their `born`.
local any_retained
local function is_open(job, span)
  if not span then return false end
  if job.added then return span.group.born == job.born end
  if any_retained == nil then any_retained = call('EXISTS', Marks.RETAINED) == 1 end
  return not any_retained or call('SISMEMBER', Marks.RETAINED, span.id) == 0
end

-- A new row is entered for every stage.
local function cost_of_a_group() return limit('group_size') * math.max(1, #Items.groups() / 4) end

local fresh, is_fresh = {}, {} -- the groups that this script has found missing, as names and by number

local function note_fresh(job, number)
  local name = Rows.name_of(number)
  is_fresh[number] = true
  if job.scratch and call('SISMEMBER', Jobs.scratch(job, 'fresh'), name) == 1 then return end
  fresh[#fresh + 1], job.new_rows = name, job.new_rows + limit('group_size')
  if job.added then table.insert(job.added, int(number)) end
  spend(cost_of_a_group())
end

-- Counts what an entry would add. Returns how many cells it has.
function M.check_entry(job, entry)
  local cells, size = 0, limit('group_size')
  for first, length, _, words in string.gmatch(entry[5], RUN_OF_CELLS) do
    local row, after, at = first + 0, first + length, 1
    cells = cells + length
    while row < after do
      local number, rows = math.floor(row / size), math.min(after - row, size - row % size)
      local bytes, next_at = Cells.measure(words, at, rows)
      if Rows.groups[number] == nil then Marks.spend_on(0.5) end
      if Rows.group(number) then
        for each = row, (job.any_open or job.added) and -1 or row + rows - 1 do
          job.any_open = is_open(job, Rows.span_at(each))
          if job.any_open then break end
          Marks.spend_on(1)
        end
      elseif is_fresh[number] or (Ranges.freed_until(row) or -1) < row + rows - 1 then
        if not is_fresh[number] then note_fresh(job, number) end
        job.any_open, job.new_bytes, job.new_cells = true, job.new_bytes + bytes, (job.new_cells or 0) + rows
      end
      row, at = row + rows, next_at
    end
  end
  return cells
end

-- What a write's new groups take from max_bytes, in a table that counts as `stored` items.
local function cost_of_write(job, stored)
  local items = Items.as_items(job.new_rows, job.new_cells or 0)
  return job.new_bytes + Budget.bookkeeping(stored, items)
end

-- Why a write that has been checked cannot be stored now. Limits hold back only the first write of a group.
function M.obstacle(job)
  if not (job.any_open or job.lease or job.added) then return 'gone' end
  if job.new_rows == 0 then return end
  if Ending.is_finished() then return 'finished' end
  local rows, bytes, stored = Budget.room()
  if job.new_rows > rows or cost_of_write(job, stored) > bytes then return 'no_room' end
end

-- The reply, if the write is not to be stored now.
local function refuse_write(job)
  local first, obstacle = Jobs.input_at(job, 0, 6), M.obstacle(job)
  if obstacle == 'gone' then return {'gone', 0, string.match(first[5], '%d+')} end
  if obstacle == 'finished' then return {'finished', 0} end
  if not obstacle then return first[2] == Payloads.ASKING and {'room', 0} end
  local least = cost_of_write(job, 0)
  if job.new_rows > (limit('max_rows') or job.new_rows) or least > limit('max_bytes') then
    return {'too_large', 0, int(least)}
  end
  Budget.note_full()
  return {Budget.block(job.token, int(least)), 0}
end

-- By default, those that this script has found missing.
function M.create_groups(job, names)
  local rows = #(names or fresh) * limit('group_size')
  if rows == 0 then return end
  for _, name in ipairs(names or fresh) do Rows.add_group(Rows.number_of(name), job.born) end
  for _, stage in ipairs(Items.groups()) do Rows.add_rows(stage, Rows.UNREADY, rows) end
  count('produced', rows)
  count('items', rows)
  remember('has_rows', 1)
end

local function author(job, span)
  local stage = job.lease and job.lease.group or job.stage or call('HGET', PREFIX .. 'seat:' .. ME, 'group')
  return stage and span.stages[stage] == Rows.LEASED and stage or '@'
end

-- A span is `is_written` until its stages have looked at it again, which they do before the script ends.
local function note_written(job, span)
  if not span.is_written then Marks.spend_on(span.rows) end
  span.is_written, Rows.changed[span], Rows.changed[span.group] = true, true, true
  if span.group.admitted and not span.version then Rows.note_version(span, span.group.admitted) end
  if job.version ~= '-' then Rows.note_version(span, job.version) end
end

-- For trimming.lua. The usual write ends its lease without trimming, and is spared this.
local function note_filled(job, span)
  local stage = job.lease and job.lease.group or job.stage
  if not stage or span.stages[stage] ~= Rows.LEASED or (job.lease and job.lease.action == 'ack') then return end
  span.filled = span.filled or {}
  span.filled[stage] = true
end

local function store_cells(job, span, column, kind, bytes, words, source)
  local owner = kind == 'shared' and span.group or span
  local replaced = owner.cells[column]
  if replaced then Cells.erase(owner, column) end
  owner.cells[column] = {bytes, words, kind == 'partial' and author(job, span) or '',
    replaced and replaced[Cells.SINCE] or source}
  if kind ~= 'shared' then
    note_filled(job, span)
    return note_written(job, span)
  end
  local spans = Rows.spans_in(owner)
  for _, each in ipairs(spans) do note_written(job, each) end
  spend(#spans / 2)
end

-- By column, the cells that begin a span and do not fill it. The next entry may well have the rest.
local unplaced = {}

-- Gives consecutive rows their cells. Those of freed rows are passed over, and counted.
local function store_run(job, column, kind, row, after, words, source, may_wait)
  local at, stored = 1, 0
  Rows.use_up(after - 1)
  while row < after do
    local span = Rows.span_at(row)
    local rows = span and math.min(after, span.first + span.rows) - row or 1
    if may_wait and span and row == span.first and rows < span.rows then
      unplaced[column] = {column, kind, row, after, string.sub(words, at), source}
      break
    end
    local bytes, next_at = Cells.measure(words, at, rows)
    if kind ~= 'none' and is_open(job, span) then
      if kind ~= 'shared' then span = Rows.cut_out(span, row, rows) end
      store_cells(job, span, column, kind, bytes, string.sub(words, at, next_at - 1), source)
      stored = stored + bytes
    else
      Cells.release(string.sub(words, at, next_at - 1))
      if not job.added then count('late_cells', rows) end
      Marks.spend_on(span and 1 or 0.25)
    end
    row, at = row + rows, next_at
  end
  count('bytes', stored)
end

-- Returns how many cells the entry has.
function M.store_entry(job, entry)
  local source, column, cells = int(recall('source') + 1), entry[4], 0
  remember('source', source)
  for first, length, kind, words in string.gmatch(string.gsub(entry[5], '@', source), RUN_OF_CELLS) do
    local row, earlier = first + 0, unplaced[column]
    cells, unplaced[column] = cells + length, nil
    if earlier and earlier[2] == kind and earlier[4] == row then
      row, words = earlier[3], earlier[5] .. words
    elseif earlier then
      store_run(job, unpack(earlier))
    end
    store_run(job, column, kind, row, first + length, words, source, kind == 'whole' or kind == 'partial')
  end
  Cells.added = Cells.added + cells
  call('HSET', Cells.RECORDS, source, entry[3])
  call('HSET', Cells.SOURCES, source, string.format('%d %s', cells, Payloads.adopt(entry[2], entry[1])))
  return cells
end

-- Ends the storing that one script does, and offers the rows to the stages that now have their columns.
function M.settle(job)
  for column, run in pairs(unplaced) do
    unplaced[column] = nil
    store_run(job, unpack(run))
  end
  for span in pairs(Rows.changed) do -- this adds nothing to it, since the span's group is there already
    if span.is_written then
      span.is_written = nil
      Rows.reconsider_everywhere(span)
    end
  end
end

-- Reads the first entry's context. Returns the reply if the write must not begin.
function M.begin_write(job, context)
  local version, number, holder, action = string.match(context, '^(%S+) (%S+) (%S+) ?(%a*)$')
  job.phase, job.version, job.new_rows, job.new_bytes = 'check', version, 0, 0
  if number == 'new' then
    if state.numbering == 'allocated' then return {'mixed', 0} end
    job.added, job.born = {}, recall('source')
  elseif number ~= '-' then
    local pages = Leases.pages_held(number, holder)
    if #pages == 0 then return {'lost', 0} end
    job.lease = {pages = pages, holder = holder, action = action == 'trim' and action or 'ack',
      group = Leases.group_of(pages[1])}
  end
end

-- Returns the reply.
function M.end_write(job)
  Writers.note_writer()
  if state.reading then
    remember('reading', nil)
    wake('cells')
  end
  if job.added then remember('numbering', 'indexed') end
  return {'ok', int(job.size / 6), job.added and 'g' .. table.concat(job.added, 'g') or '-'}
end

M.write_step = Guard.guarded(function(job)
  local is_one_step = not job.phase
  local refused = is_one_step and M.begin_write(job, Jobs.input_at(job, 5, 1)[1])
  if refused then return refused end
  if job.phase == 'check' then
    local is_checked = visit_entries(job, M.check_entry)
    is_one_step = is_one_step and is_checked and work_left > -PAGE
    refused = is_checked and refuse_write(job)
    if refused then return refused end
    if is_checked and job.new_rows > 0 then
      remember('is_full', nil)
      Budget.unblock(job.token)
    end
    if not is_one_step then
      in_pieces('SADD', Jobs.scratch(job, 'fresh'), fresh)
      job.phase = is_checked and 'create' or 'check'
      return spend(PAGE)
    end
    M.create_groups(job)
    job.phase = 'store'
  end
  if job.phase == 'create' then
    local names = call('SPOP', Jobs.scratch(job, 'fresh'), math.ceil(PAGE / cost_of_a_group()))
    M.create_groups(job, names)
    spend(#names * cost_of_a_group())
    if #names == 0 then job.phase = 'store' end
  elseif job.phase == 'store' and visit_entries(job, M.store_entry) then
    job.phase = 'acknowledge'
  end
  M.settle(job)
  if job.phase ~= 'acknowledge' then return end
  if job.lease and ((work_left <= 0 and not is_one_step) or not Leases.end_pages_step(job.lease)) then return end
  return M.end_write(job)
end)
