-- What a take does with groups whose version is out of its bounds. It drops them or, with `job.redo`, sends them back
-- to that stage. This concerns only the rows that the taking stage has not been given yet.

local Cells = require('table.cells')
local Dropping = require('table.dropping')
local Ending = require('delivery.ending')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Rows = require('table.rows')
local Supply = require('table.supply')
local Trimming = require('table.trimming')
local M = ...

local function group_named(name) return Rows.group(Rows.number_of(name)) end

local function spans_to_come(job, group)
  local spans = {}
  for _, span in ipairs(group and Rows.spans_in(group) or {}) do
    local status = span.stages[job.group]
    if status == Rows.UNREADY or status == Rows.WAITING then spans[#spans + 1] = span end
  end
  return spans
end

-- A trainer that starts afresh has abandoned the weights of all earlier launches, whatever their numbers. Without
-- pacing, it shows that by taking with `max_version` 0. `state.fresh_launch` is the latest launch that began so.
function M.note_fresh_start(job)
  job.is_afresh = (job.is_afresh or job.max_version == '0') and state.fresh_launch ~= state.launches
  if job.is_afresh then remember('fresh_launch', state.launches) end
end

local function is_from_before_fresh_start(job, group)
  return (job.max_version or job.role == 'trainer') and tonumber(group.launch or 0) < recall('fresh_launch')
end

local function has_stale_row(job, spans)
  local lowest, highest = tonumber(job.min_version or '') or -math.huge, tonumber(job.max_version or '') or math.huge
  for _, span in ipairs(spans) do
    local version = Rows.version_of(span)
    if version and (tonumber(version) < lowest or tonumber(span.newest or version) > highest
      or is_from_before_fresh_start(job, span.group)) then return true end
  end
  return false
end

-- Lists the groups of those units that are stale, for `deal_with_stale`. Returns how many there are.
function M.find_stale(job, units)
  local is_listed = {}
  for _, unit in ipairs((job.min_version or job.max_version) and units or {}) do
    local name = has_stale_row(job, unit) and unit[1].group.id
    if name and not is_listed[name] then job.stale[#job.stale + 1], is_listed[name] = name, true end
  end
  return #job.stale
end

local function is_later(cells, source) return tonumber(cells[Cells.SINCE]) > source end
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

local function has_later_cell(spans, source)
  for _, span in ipairs(spans) do
    for _, cells in pairs(span.cells) do
      if is_later(cells, source) then return true end
    end
  end
  return false
end

-- Sending a group back is of no use if its rows would be offered again as they are, only without their version.
local function can_redo(job, group, spans)
  local source = last_source_before(job, group)
  if job.redo == job.group then return has_later_cell(spans, source) end -- a partial rollout starts again
  for _, span in ipairs(spans) do
    local waits = false
    for _, column in ipairs(Rows.needs(job.group) or {}) do
      local cells = Rows.cells_of(span, column)
      waits = waits or not cells or is_later(cells, source)
    end
    if not waits then return false end
  end
  return true
end

local function erase_later_cells(owner, source)
  for column, cells in pairs(owner.cells) do
    if is_later(cells, source) then Cells.erase(owner, column) end
  end
end

local function send_back(job, group, spans)
  local source, stages, was_finished = last_source_before(job, group), stages_to_repeat(job, group), {}
  count('redone', #Rows.ids_of(spans, {}))
  for _, stage in ipairs(stages) do was_finished[stage] = Rows.has_finished(group, stage) end
  for _, stage in ipairs(stages) do Trimming.restore(group, stage, spans) end
  local ids = Rows.ids_of(spans, {})
  erase_later_cells(group, source)
  group.admitted = nil
  group.age, group.top, group.repeats, Rows.changed[group] = 0, nil, group.repeats or {}, true
  call('ZREM', Rows.VERSIONS, group.id)
  for _, span in ipairs(spans) do
    erase_later_cells(span, source)
    span.version, span.newest, span.age, span.tries = nil, nil, 0, {}
  end
  for _, stage in ipairs(stages) do
    if stage == job.redo or was_finished[stage] then group.repeats[stage] = true end
    if group.taken then group.taken[stage] = nil end
    Leases.forget_uncommitted(stage, ids)
    Marks.mark(stage, ids, nil)
    for _, span in ipairs(spans) do Rows.set_status(span, stage, Rows.UNREADY) end
  end
  for _, span in ipairs(Rows.spans_in(group)) do
    Rows.changed[span] = true
    Rows.reconsider_everywhere(span)
  end
  call('SADD', Rows.REDONE, group.id)
  Marks.spend_on(#ids * 3 + 4)
end

local function is_leased_elsewhere(job, spans)
  for _, span in ipairs(spans) do
    for stage, status in pairs(span.stages) do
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
        if job.leased[Rows.name_of(Rows.number_at(id + 0))] then return true end
      end
    end)
    job.ending = #names > 0 and {pages = names, action = 'undo'} or nil
  end
end

local function deal_with_one(job, name)
  local group = group_named(name)
  local spans = spans_to_come(job, group)
  if #spans == 0 then return end
  if not (job.redo and can_redo(job, group, spans)) or (Ending.is_finished() and not Supply.has_reader(job.redo)) then
    Dropping.drop_group(group.number, 'dropped_stale')
  elseif not job.is_searched and is_leased_elsewhere(job, spans) then
    job.leased[name] = true
  else
    send_back(job, group, spans)
  end
end

-- A trainer that has gone back to a checkpoint will use the abandoned versions' numbers again. So all groups above
-- `max_version` are dealt with now, however far they are from the front.
local function look_for_newer(job)
  local most = math.ceil(Items.page() / limit('group_size'))
  local lowest = job.is_afresh and '-inf' or '(' .. job.max_version
  local names = call('ZRANGEBYSCORE', Rows.VERSIONS, lowest, '+inf', 'LIMIT', job.passed or 0, most)
  for _, name in ipairs(names) do
    if has_stale_row(job, spans_to_come(job, group_named(name))) then job.stale[#job.stale + 1] = name end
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
      local group = group_named(name)
      if group and group.repeats[stage] and not Rows.has_finished(group, stage) then
        Dropping.drop_group(group.number, 'dropped_stale')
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
