-- What a take does with groups whose version is out of its bounds. It drops them or, with `job.redo`, sends them back
-- to that stage. This concerns only the rows that the taking stage has not been given yet.

local Ending = require('delivery.ending')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Rows = require('table.rows')
local Supply = require('table.supply')
local M = ...

local function rows_to_come(job, name)
  local ids = {}
  for _, id in ipairs(Rows.entry(name) and Items.present(Rows.rows_of(name)) or {}) do
    local status = Rows.entry(id).stages[job.group]
    if status == Rows.UNREADY or status == Rows.WAITING then ids[#ids + 1] = id end
  end
  return ids
end

local function has_stale_row(job, ids)
  local lowest, highest = tonumber(job.min_version or '') or -math.huge, tonumber(job.max_version or '') or math.huge
  for _, id in ipairs(ids) do
    local version, newest = Rows.entry(id).version, Rows.entry(id).newest
    if version and (tonumber(version) < lowest or tonumber(newest or version) > highest) then return true end
  end
  return false
end

-- Lists the groups of those units that are stale, for `deal_with_stale`. Returns how many there are.
function M.find_stale(job, units)
  local is_listed = {}
  for _, unit in ipairs((job.min_version or job.max_version) and units or {}) do
    local name = has_stale_row(job, unit) and Rows.group_of(unit[1])
    if name and not is_listed[name] then job.stale[#job.stale + 1], is_listed[name] = name, true end
  end
  return #job.stale
end

local function is_later(cell, source) return tonumber(cell[Rows.FIRST_SOURCE] or cell[Rows.SOURCE]) > source end
local function last_source_before(job, group) return group.taken and group.taken[job.redo] or math.huge end

-- Every stage starts again, except those that had finished the group before it first went to `job.redo`.
local function stages_to_repeat(job, group)
  local stages, source = {}, last_source_before(job, group)
  for _, stage in ipairs(Items.groups()) do
    local ended = Rows.has_finished(group, stage) and group.ended and group.ended[stage]
    if stage == job.redo or not ended or ended > source then stages[#stages + 1] = stage end
  end
  return stages
end

local function has_later_cell(ids, source)
  for _, id in ipairs(ids) do
    for _, cell in pairs(Rows.entry(id).cells) do
      if is_later(cell, source) then return true end
    end
  end
  return false
end

-- Sending a group back is of no use if its rows would be offered again as they are, only without their version.
local function can_redo(job, name, ids)
  local source = last_source_before(job, Rows.entry(name))
  if job.redo == job.group then return has_later_cell(ids, source) end -- a partial rollout starts again
  for _, id in ipairs(ids) do
    local waits = false
    for _, column in ipairs(Rows.needs(job.group) or {}) do
      local cell = Rows.cell_of(id, column)
      waits = waits or not cell or is_later(cell, source)
    end
    if not waits then return false end
  end
  return true
end

local function erase_later_cells(id, source)
  local cells = Rows.entry(id).cells
  for column, cell in pairs(cells) do
    if is_later(cell, source) then
      count('bytes', -Rows.release(cell))
      cells[column] = nil
    end
  end
  Rows.changed[id] = true
end

local function send_back(job, name, ids)
  local group = Rows.entry(name)
  local source, stages = last_source_before(job, group), stages_to_repeat(job, group)
  erase_later_cells(name, source)
  group.age, group.top, group.repeats = 0, nil, group.repeats or {}
  Rows.versions[name] = false
  for _, id in ipairs(ids) do
    erase_later_cells(id, source)
    local row = Rows.entry(id)
    row.version, row.newest, row.age, row.tries = nil, nil, 0, {}
  end
  for _, stage in ipairs(stages) do
    if stage == job.redo or Rows.has_finished(group, stage) then group.repeats[stage] = true end
    if group.taken then group.taken[stage] = nil end
    Leases.forget_uncommitted(stage, ids)
    Marks.mark(stage, ids, nil)
    for _, id in ipairs(ids) do Rows.set_status(id, stage, Rows.UNREADY) end
  end
  for _, id in ipairs(Items.present(Rows.rows_of(name))) do
    for _, stage in ipairs(Items.groups()) do Rows.reconsider(id, stage) end
  end
  call('SADD', Rows.REDONE, name)
  count('redone', #ids)
  Marks.spend_on(#ids * 3 + 4)
end

local function is_leased_elsewhere(job, ids)
  for _, id in ipairs(ids) do
    for stage, status in pairs(Rows.entry(id).stages) do
      if status == Rows.LEASED and stage ~= job.group then return true end
    end
  end
  return false
end

-- Ends the other stages' leases on the groups in `job.leased`, a step at a time. A lease ends as a whole, since its
-- holder would otherwise go on to store results for the erased cells.
local function end_other_leases(job)
  if job.ending then
    if Leases.end_pages_step(job.ending) then job.ending = nil end
  elseif job.is_searched then
    for name in pairs(job.leased) do job.stale[#job.stale + 1] = name end
    job.leased = {}
  else
    local names
    names, job.is_searched = Leases.next_wanted_leases(job, function(page)
      for _, id in ipairs(page.group ~= job.group and page.ids or {}) do
        if job.leased[Rows.group_of(id)] then return true end
      end
    end)
    job.ending = #names > 0 and {pages = names, action = 'undo'} or nil
  end
end

local function deal_with_one(job, name)
  local ids = rows_to_come(job, name)
  if #ids == 0 then return end
  if not (job.redo and can_redo(job, name, ids)) or (Ending.is_finished() and not Supply.has_reader(job.redo)) then
    Rows.drop_group(name, 'dropped_stale')
  elseif not job.is_searched and is_leased_elsewhere(job, ids) then
    job.leased[name] = true
  else
    send_back(job, name, ids)
  end
end

-- A trainer that has gone back to a checkpoint will use the abandoned versions' numbers again. So all groups above
-- `max_version` are dealt with now, however far they are from the front.
local function look_for_newer(job)
  Rows.save_versions()
  local most = math.ceil(Items.page() / limit('group_size'))
  local names = call('ZRANGEBYSCORE', Rows.VERSIONS, '(' .. job.max_version, '+inf', 'LIMIT', job.passed or 0, most)
  for _, name in ipairs(names) do
    if has_stale_row(job, rows_to_come(job, name)) then job.stale[#job.stale + 1] = name end
  end
  Marks.spend_on(#names * limit('group_size'))
  job.passed, job.has_seen_newer = (job.passed or 0) + #names - #job.stale, #names < most
end

-- After `finish`, a group that was sent back is dropped if a stage that must repeat it has no reader left.
local function drop_abandoned(job)
  if not job.without_reader then
    job.without_reader = {}
    for _, stage in ipairs(Items.groups()) do
      local has_rows = Rows.rows_in(stage, Rows.WAITING) > 0
      if has_rows and not Supply.has_reader(stage) then table.insert(job.without_reader, stage) end
    end
  end
  if #job.without_reader == 0 then return true end
  local names, is_last = Jobs.next_of_scan(job, 'SSCAN', Rows.REDONE, math.ceil(Items.page() / limit('group_size')))
  for _, name in ipairs(names) do
    for _, stage in ipairs(job.without_reader) do
      local group = Rows.entry(name)
      if group and group.repeats[stage] and not Rows.has_finished(group, stage) then
        Rows.drop_group(name, 'dropped_stale')
      end
    end
  end
  spend(#names)
  return is_last
end

-- Does one step of the work. Returns whether none is left.
function M.deal_with_stale(job)
  if #job.stale > 0 then
    deal_with_one(job, table.remove(job.stale))
  elseif next(job.leased) then
    end_other_leases(job)
  elseif job.is_searched then
    job.is_searched = nil
  elseif job.max_version and not job.has_seen_newer then
    look_for_newer(job)
  elseif job.redo and not job.has_seen_abandoned and Ending.is_finished() then
    job.has_seen_abandoned = drop_abandoned(job)
  else
    return true
  end
end
