-- The job behind write.lua. It goes through its entries twice, first to check them and then to store them. A cell costs
-- much less than loading a row, so a script that has used up its work still continues with rows that it has loaded.

local Budget = require('delivery.budget')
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

local CELL = '(%d+) (%a+) (%d+) (%d+)(%S*)'
local MOST_CELLS = 8 * PAGE

-- Calls `visit` with each of the next entries. Returns whether they were the last.
local function visit_entries(job, visit)
  local cells = 0
  while job.at < job.size do
    local words = Jobs.input_at(job, job.at, 6)
    local first = string.match(words[5], '%d+')
    local is_loaded = Rows.loaded[first] or (Rows.loaded[Rows.group_of(first)] == false and job.phase == 'check')
    if cells > 0 and (cells > MOST_CELLS or (work_left <= 0 and not is_loaded)) then
      spend(PAGE)
      return false
    end
    cells = cells + visit(words) + 3 + #words[3] / 512
    job.at = job.at + 6
  end
  job.at = 0
  return true
end

-- Whether a row can take cells: it is stored and some stage needs it, or its group is still to come.
-- A write that only adds groups knows those that it has created itself by their `born`.
local open_rows, any_retained = {}, nil
local function is_open(job, id)
  local group = job.added and Rows.entry(Rows.group_of(id))
  if group then
    Marks.spend_on(1)
    return group.born == job.born
  end
  if open_rows[id] == nil then
    if any_retained == nil then any_retained = call('EXISTS', Marks.RETAINED) == 1 end
    if Rows.entry(Rows.group_of(id)) then
      open_rows[id] = Rows.entry(id) and not (any_retained and call('SISMEMBER', Marks.RETAINED, id) == 1) or false
      Marks.spend_on(1)
    else
      open_rows[id] = not Ranges.freed_until(tonumber(id))
    end
  end
  return open_rows[id]
end

-- A new row is entered for every stage.
local function cost_of_a_group() return limit('group_size') * math.max(1, #Items.groups() / 4) end

-- Counts what the write would add, and lists in `fresh` the groups that it would create.
local function check_entries(job, fresh)
  local is_fresh, earlier = {}, job.scratch and Jobs.scratch(job, 'fresh')
  return visit_entries(job, function(words)
    local cells = 0
    for id, _, bytes in string.gmatch(words[5], CELL) do
      local group = Rows.group_of(id)
      if is_open(job, id) then job.any_open = true end
      if is_open(job, id) and not Rows.entry(group) and not is_fresh[group] then
        is_fresh[group] = true
        if not (earlier and call('SISMEMBER', earlier, group) == 1) then
          fresh[#fresh + 1], job.new_rows = group, job.new_rows + limit('group_size')
          if job.added then table.insert(job.added, string.sub(group, 2)) end
          spend(cost_of_a_group())
        end
      end
      if is_fresh[group] then
        job.new_bytes, job.new_cells = job.new_bytes + tonumber(bytes), (job.new_cells or 0) + 1
      end
      cells = cells + 1
    end
    return cells
  end)
end

-- What a write's new groups take from max_bytes, in a table that counts as `stored` items.
local function cost_of_write(job, stored)
  local items = Items.as_items(job.new_rows, job.new_cells or 0)
  while items > 0 and Budget.cost(0, stored + 1) == 0 do stored, items = stored + 1, items - 1 end
  return job.new_bytes + items * Budget.cost(0, stored + 1)
end

-- The reply, if the write cannot be stored now. Limits hold back only the first write of a group.
local function refuse_write(job)
  local first = Jobs.input_at(job, 0, 6)
  if not (job.any_open or job.lease or job.added) then return {'gone', 0, string.match(first[5], '%d+')} end
  if job.new_rows > 0 then
    if Ending.is_finished() then return {'finished', 0} end
    local least = cost_of_write(job, 0)
    if job.new_rows > (limit('max_rows') or job.new_rows) or least > limit('max_bytes') then
      return {'too_large', 0, int(least)}
    end
    local rows, bytes, stored = Budget.room()
    if job.new_rows > rows or cost_of_write(job, stored) > bytes then
      Budget.note_full()
      return {Budget.block(job.token, int(least)), 0}
    end
  end
  return first[2] == Payloads.ASKING and {'room', 0}
end

local function create_groups(job, groups, touched)
  local size = limit('group_size')
  for _, group in ipairs(groups) do
    Rows.loaded[group] = {cells = {}, living = size, absent = {}, waiting = {}, age = 0, born = job.born}
    Rows.changed[group] = true
    local ids = Rows.rows_of(group)
    for _, id in ipairs(ids) do
      Rows.loaded[id], Rows.changed[id], touched[id] = {cells = {}, stages = {}, tries = {}, age = 0}, true, true
    end
  end
  for _, stage in ipairs(Items.groups()) do Rows.add_rows(stage, Rows.UNREADY, #groups * size) end
  count('produced', #groups * size)
  count('items', #groups * size)
end

-- Cells of freed rows are passed over, and counted.
local function store_entries(job, touched)
  local version, records, sources, last_source, highest = job.version, {}, {}, recall('source'), -1

  local function author(id)
    local stage = job.lease and job.lease.group or job.stage or call('HGET', PREFIX .. 'seat:' .. ME, 'group')
    return stage and Rows.entry(id).stages[stage] == Rows.LEASED and stage or '@'
  end

  local function store(id, column, kind, cell)
    local owner = kind == 'shared' and Rows.group_of(id) or id
    local cells = Rows.entry(owner).cells
    count('bytes', cell[Rows.SIZE] - (cells[column] and Rows.release(cells[column]) or 0))
    cell[Rows.FIRST_SOURCE] = cells[column] and (cells[column][Rows.FIRST_SOURCE] or cells[column][Rows.SOURCE])
    cells[column], Rows.changed[owner] = cell, true
    Rows.count_cell(cell)
    local ids = kind == 'shared' and Items.present(Rows.rows_of(owner)) or {id}
    for _, each in ipairs(ids) do
      if version ~= '-' then Rows.note_version(each, version) end
      touched[each] = true
    end
    if kind == 'shared' then spend(#ids / 2) end -- Each row of the group must be looked at again.
    return #ids
  end

  local is_last = visit_entries(job, function(words)
    last_source = last_source + 1
    local source, payload, start, kept, work = int(last_source), Payloads.adopt(words[2], words[1]), 0, 0, 0
    local is_bundle = not string.match(words[5], '^' .. CELL .. '$')
    for id, kind, bytes, length, tokens in string.gmatch(words[5], CELL) do
      if kind ~= 'none' and is_open(job, id) then
        local unfinished = kind == 'partial' and author(id) or ''
        local cell = {bytes, source, length .. tokens, unfinished, is_bundle and int(start) or '-'}
        work = work + store(id, words[4], kind, cell)
        kept, highest = kept + 1, math.max(highest, tonumber(id))
      else
        if not job.added then count('late_cells', 1) end
        work = work + 1
      end
      start = start + length
    end
    if kept == 0 then
      Payloads.free(payload)
    else
      records[#records + 1], records[#records + 2] = source, words[3]
      sources[#sources + 1], sources[#sources + 2] = source, int(kept) .. ' ' .. payload
    end
    return work
  end)
  remember('source', last_source)
  in_pieces('HSET', Rows.RECORDS, records)
  in_pieces('HSET', Rows.SOURCES, sources)
  Rows.use_up(highest)
  return is_last
end

-- Reads the first entry's context. Returns the reply if the write must not begin.
local function begin_write(job)
  local version, number, holder = string.match(Jobs.input_at(job, 5, 1)[1], '^(%S+) (%S+) (%S+)$')
  job.phase, job.version, job.new_rows, job.new_bytes = 'check', version, 0, 0
  if number == 'new' then
    if state.numbering == 'allocated' then return {'mixed', 0} end
    job.added, job.born = {}, recall('source')
  elseif number ~= '-' then
    local pages = Leases.pages_held(number, holder)
    if #pages == 0 then return {'lost', 0} end
    local group = string.match(call('HGET', Leases.LEASES, pages[1]), '^%S+')
    job.lease = {pages = pages, holder = holder, action = 'ack', group = group}
  end
end

M.write_step = Guard.guarded(function(job)
  local is_one_step, touched = not job.phase, {}
  local refused = is_one_step and begin_write(job)
  if refused then return refused end
  if job.phase == 'check' then
    local fresh = {}
    local is_checked = check_entries(job, fresh)
    is_one_step = is_one_step and is_checked and work_left > -PAGE
    refused = is_checked and refuse_write(job)
    if refused then return refused end
    if is_checked and job.new_rows > 0 then
      remember('has_rows', 1)
      remember('is_full', nil)
      Budget.unblock(job.token)
    end
    if not is_one_step then
      in_pieces('SADD', Jobs.scratch(job, 'fresh'), fresh)
      job.phase = is_checked and 'create' or 'check'
      return spend(PAGE)
    end
    create_groups(job, fresh, touched)
    job.phase = 'store'
  end
  if job.phase == 'create' then
    local groups = call('SPOP', Jobs.scratch(job, 'fresh'), math.ceil(PAGE / cost_of_a_group()))
    create_groups(job, groups, touched)
    spend(#groups * cost_of_a_group())
    if #groups == 0 then job.phase = 'store' end
  elseif job.phase == 'store' and store_entries(job, touched) then
    job.phase = 'acknowledge'
  end
  for id in pairs(touched) do
    for _, stage in ipairs(Items.groups()) do Rows.reconsider(id, stage) end
  end
  if job.phase ~= 'acknowledge' then return end
  if job.lease and ((work_left <= 0 and not is_one_step) or not Leases.end_pages_step(job.lease)) then return end
  Writers.note_writer()
  if state.reading then
    remember('reading', nil)
    wake('cells')
  end
  if job.added then remember('numbering', 'indexed') end
  return {'ok', job.size / 6, job.added and 'g' .. table.concat(job.added, 'g') or '-'}
end)
