-- A table's rows. Its stages are the groups of marks.lua; here a "group" is `group_size` rows,
-- which come into being together.
--
-- What is booked is a span: neighbouring rows of a group that have all fared alike. A group begins as one span, or as
-- several if it is very large. A span is cut in two when something happens to only a part of it.
--
-- A span is stored under its first row as {rows, cells, stages, tries, age, version}. `cells` is by column; see
-- cells.lua. `stages` has its status for each stage: UNREADY, WAITING, LEASED or DONE. `tries` counts each stage's
-- failed attempts, and `age` how often it has come back with a partial cell. `version` is the lowest that it was given.
-- If it was given several, `newest` is the highest. `filled` has the stages that have written to it under their
-- present leases, and flow.lua describes `times`. While loaded, it also has its `first` row, `id` and `group`.
--
-- A group is stored under "g<number>" as {map, cells, living, age, waiting, absent}. `map` has a character for each
-- row: "[" if a span begins or began there, or else "-". The others are its shared cells, how many of its rows are
-- stored, their highest age, and for each stage how many are WAITING and how many UNREADY or LEASED. Once it has them,
-- `top` is the highest version of its rows, and `taken` and `ended` say what the last source was when each stage first
-- took the group and when it finished it. `launch` counts the launches that the table had outlived when the group got
-- its first version. `repeats` has the stages that `redo` has made do it again. While loaded, it also has its `number`
-- and its name as `id`. trimming.lua and paced.lua describe the fields that they add.

local Cells = require('table.cells')
local Ending = require('delivery.ending')
local Flow = require('table.flow')
local Marks = require('delivery.marks')
local Paced = require('table.paced')
local Revisions = require('table.revisions')
local Supply = require('table.supply')
local Waiters = require('delivery.waiters')
local M = ...

M.ROWS = OBJECT .. 'rows'
M.VERSIONS = OBJECT .. 'versions' -- group -> its `top`
M.REDONE = OBJECT .. 'redone' -- the groups that have `repeats`
M.UNREADY, M.WAITING, M.LEASED, M.DONE = nil, 'w', 'l', 'd'
-- Both hold padded numbers, oldest first. Groups of one row are not listed, since they are taken as rows.
function M.waiting_spans(stage) return OBJECT .. 'waiting:' .. stage end
function M.whole_groups(stage) return OBJECT .. 'whole:' .. stage end

local WIDEST = 64 -- a call on one row loads all of its span

-- What has been looked up, by number and by first row. It is false if it is not stored.
M.groups, M.spans = {}, {}
M.changed = {} -- group or span -> whether it is still stored
M.tallied = {} -- stage -> status -> how many rows this script has added
local latest -- the span that was looked up last

function M.forget_all() M.groups, M.spans, M.changed, M.tallied, latest = {}, {}, {}, {}, nil end

function M.number_at(row) return math.floor(row / limit('group_size')) end
function M.name_of(number) return string.format('g%d', number) end
function M.number_of(name) return tonumber(string.sub(name, 2)) end

-- `upgraded` is for an observer, which may meet an earlier format.
M.upgraded = nil
local function load(id)
  local text = call('HGET', M.ROWS, id)
  local entry = text and cjson.decode(text)
  if entry then entry.id = id end
  return entry and M.upgraded and M.upgraded(entry) or entry
end

function M.group(number)
  local group = M.groups[number]
  if group == nil then
    group = load(M.name_of(number))
    if group then group.number = number end
    M.groups[number] = group
  end
  return group
end

-- The entry with the rows that have been trimmed off a group.
function M.trimmed_off(group)
  group.trimmed = group.trimmed or (group.is_trimmed and load('u' .. group.id)) or {id = 'u' .. group.id, spans = {}}
  return group.trimmed
end

local function span_from(group, first)
  local span = M.spans[first]
  if span == nil then
    span = load(int(first))
    if span then span.first, span.group = first, group end
    M.spans[first] = span
  end
  return span
end

-- The span that has a row, or false.
function M.span_at(row)
  if latest and row >= latest.first and row < latest.first + latest.rows then return latest end
  local size = limit('group_size')
  local group = M.group(math.floor(row / size))
  while group and string.byte(group.map, row % size + 1) == 45 do row = row - 1 end -- "-"
  latest = group and span_from(group, row)
  return latest
end

function M.spans_in(group)
  local spans, first, at = {}, group.number * #group.map, 1
  while at do
    spans[#spans + 1] = span_from(group, first + at - 1) or nil
    at = string.find(group.map, '[', at + 1, true)
  end
  return spans
end

-- Adds the rows of some spans to a list, as the modules that objects share name them.
function M.ids_of(spans, ids)
  for _, span in ipairs(spans) do
    ids[#ids + 1] = span.id
    for row = span.first + 1, span.first + span.rows - 1 do ids[#ids + 1] = int(row) end
  end
  return ids
end

function M.add_span(span, group, first, rows)
  span.id, span.group, span.first, span.rows = int(first), group, first, rows
  M.spans[first], M.changed[span], M.changed[group] = span, true, true
  return span
end

-- Its spans are marked `is_written`; see writing.lua.
function M.add_group(number, born)
  local size = limit('group_size')
  local group = {id = M.name_of(number), number = number, map = '', cells = {}, living = size, absent = {},
    waiting = {}, age = 0, born = born}
  M.groups[number] = group
  for offset = 0, size - 1, WIDEST do
    local rows = math.min(WIDEST, size - offset)
    group.map = group.map .. '[' .. string.rep('-', rows - 1)
    M.add_span({cells = {}, stages = {}, tries = {}, age = 0, is_written = true}, group, number * size + offset, rows)
  end
end

local function copy_of(fields)
  local copy = {}
  for name, value in pairs(fields) do copy[name] = value end
  return copy
end

-- Keeps the first `rows` of a span, and returns the new span that has the others.
function M.cut(span, rows)
  local group, others = span.group, copy_of(span)
  M.add_span(others, group, span.first + rows, span.rows - rows)
  others.cells, others.stages, others.tries = {}, copy_of(span.stages), copy_of(span.tries)
  for _, field in ipairs({'restaged', 'filled', 'times'}) do others[field] = span[field] and copy_of(span[field]) end
  for column, cells in pairs(span.cells) do others.cells[column] = Cells.cut(cells, rows) end
  span.rows, M.changed[span] = rows, true
  local offset = others.first % #group.map
  group.map = string.sub(group.map, 1, offset) .. '[' .. string.sub(group.map, offset + 2)
  for stage, status in pairs(span.stages) do
    local waiting = status == M.WAITING and M.waiting_spans(stage)
    if waiting then call('ZADD', waiting, call('ZSCORE', waiting, pad(span.first)), pad(others.first)) end
  end
  Marks.copy(span.id, others.id)
  return others
end

-- Makes some of a span's rows a span of their own, and returns that.
function M.cut_out(span, first, rows)
  if first > span.first then span = M.cut(span, first - span.first) end
  if rows < span.rows then M.cut(span, rows) end
  return span
end

-- Calls `visit` for each stretch of the listed rows that follow each other in one span, with that span, the first of
-- them, and how many they are. Rows that are not stored are passed over.
function M.each_stretch(ids, visit)
  local at = 1
  while ids[at] do
    local first, rows = ids[at] + 0, 1
    local span = M.span_at(first)
    if span then
      local most = math.min(span.first + span.rows - first, #ids - at + 1)
      while rows < most and ids[at + rows] - rows == first do rows = rows + 1 end
      visit(span, first, rows)
    end
    at = at + rows
  end
end

-- The spans that have just those of the listed rows that are stored. It cuts them out where necessary.
function M.spans_of(ids)
  local spans, is_listed = {}, {}
  M.each_stretch(ids, function(span, first, rows)
    if is_listed[span] then return end
    span = M.cut_out(span, first, rows)
    spans[#spans + 1], is_listed[span] = span, true
  end)
  return spans
end

function M.cells_of(span, column) return span.cells[column] or span.group.cells[column] end

M.stage_names, M.declared, M.needed = nil, nil, {}
function M.stages()
  if not M.stage_names then
    M.stage_names, M.declared = {}, cjson.decode(setting('stages'))
    for stage in pairs(M.declared) do M.stage_names[#M.stage_names + 1] = stage end
    table.sort(M.stage_names)
  end
  return M.stage_names
end

-- A stage that is declared as '*' needs what its latest reader asked for.
function M.needs(stage)
  if M.needed[stage] == nil then
    M.stages()
    local asked = M.declared[stage] == '*' and state['needs ' .. stage]
    M.needed[stage] = M.declared[stage] ~= '*' and M.declared[stage] or (asked and split(asked)) or false
  end
  return M.needed[stage]
end

function M.lacks(span, column, stage)
  local cells = M.cells_of(span, column)
  return not cells or (cells[Cells.UNFINISHED] ~= '' and cells[Cells.UNFINISHED] ~= stage)
end

function M.is_left_partial(span, stage)
  for _, cells in pairs(span.cells) do
    if cells[Cells.UNFINISHED] == stage then return true end
  end
  return false
end

function M.rows_in(stage, status)
  return recall((status or 'u') .. ' ' .. stage) + (M.tallied[stage] and M.tallied[stage][status or 'u'] or 0)
end
function M.add_rows(stage, status, amount)
  local added = M.tallied[stage] or {u = 0, w = 0, l = 0, d = 0}
  M.tallied[stage], added[status or 'u'] = added, added[status or 'u'] + amount
end

function M.raise_top(group, version)
  if not group.top then group.launch = state.launches end
  if not group.top or (group.top ~= version and tonumber(group.top) < tonumber(version)) then
    group.top, M.changed[group] = version, true
    call('ZADD', M.VERSIONS, version, group.id)
  end
end

function M.note_version(span, version)
  if span.version == version then return end
  local newest = span.newest or span.version
  if newest then span.newest = tonumber(newest) > tonumber(version) and newest or version end
  if not span.version or tonumber(version) < tonumber(span.version) then span.version = version end
  M.changed[span] = true
  M.raise_top(span.group, version)
end

function M.version_of(span) return span.version or span.group.admitted end

function M.has_finished(group, stage) return group.absent[stage] == 0 and group.waiting[stage] == 0 end

-- Groups that pacing has admitted go first, by version, with ranks below this. Then come the oldest partial rows.
M.AFTER_ADMITTED = '-1e15'
function M.rank_of(entry, group)
  return group.admitted and int(group.admitted - 2e15) or entry.age == 0 and '0' or int(-entry.age)
end

function M.set_status(span, stage, status)
  local before, group, rows = span.stages[stage], span.group, span.rows
  if before == status then return end
  span.stages[stage], M.changed[span], M.changed[group] = status, true, true
  if span.filled then span.filled[stage] = nil end
  Flow.note_status(span, stage, status)
  M.add_rows(stage, before, -rows)
  M.add_rows(stage, status, rows)
  local absent, waiting = group.absent[stage] or #group.map, group.waiting[stage] or 0
  local was_whole = absent == 0 and waiting > 0
  if before == M.WAITING then
    waiting = waiting - rows
    call('ZREM', M.waiting_spans(stage), pad(span.first))
  elseif before ~= M.DONE then
    absent = absent - rows
  end
  if status == M.WAITING then
    waiting = waiting + rows
    call('ZADD', M.waiting_spans(stage), M.rank_of(span, group), pad(span.first))
  elseif status ~= M.DONE then
    absent = absent + rows
  end
  group.absent[stage], group.waiting[stage], group.age = absent, waiting, math.max(group.age, span.age)
  local moment = status == M.LEASED and 'taken' or absent + waiting == 0 and 'ended'
  if moment and (moment == 'ended' or not (group.taken and group.taken[stage])) then
    group[moment] = group[moment] or {}
    group[moment][stage] = recall('source')
  end
  if #group.map == 1 then return end
  if absent == 0 and waiting > 0 then
    call('ZADD', M.whole_groups(stage), M.rank_of(group, group), pad(group.number))
  elseif was_whole then
    call('ZREM', M.whole_groups(stage), pad(group.number))
  end
end

function M.reconsider(span, stage)
  local status = span.stages[stage]
  if status ~= M.UNREADY and status ~= M.WAITING then return end
  local columns = M.needs(stage)
  for i = 1, columns and #columns or 0 do
    if M.lacks(span, columns[i], stage) then return M.set_status(span, stage, M.UNREADY) end
  end
  M.set_status(span, stage, columns and M.WAITING or M.UNREADY)
end

function M.reconsider_everywhere(span)
  for _, stage in ipairs(M.stages()) do M.reconsider(span, stage) end
end

function M.bytes_of(entry)
  local bytes = 0
  for _, cells in pairs(entry.cells) do bytes = bytes + cells[Cells.BYTES] end
  return bytes
end

-- The caller counts the span's own bytes.
function M.remove(span)
  local group = span.group
  span.times = nil -- a stage that still has it has not completed it
  for _, stage in ipairs(M.stages()) do M.set_status(span, stage, M.DONE) end
  for _, cells in pairs(span.cells) do Cells.release(cells[Cells.WORDS]) end
  group.living, M.spans[span.first], M.changed[span], latest = group.living - span.rows, false, false, nil
  M.changed[group] = group.living > 0
  if group.living > 0 then return end
  M.groups[group.number] = false
  for column in pairs(group.cells) do Cells.erase(group, column) end
  for _, trimmed in ipairs(group.is_trimmed and M.trimmed_off(group).spans or {}) do
    for column in pairs(trimmed.cells) do Cells.erase(trimmed, column) end
  end
  if group.trimmed then M.changed[group.trimmed] = false end
  if group.top then call('ZREM', M.VERSIONS, group.id) end
  if group.repeats then call('SREM', M.REDONE, group.id) end
end

-- Makes sure that allocate() never hands out this row or the rest of its group, since callers may pick their own
-- numbers.
function M.use_up(row)
  if row >= recall('next') then remember('next', (M.number_at(row) + 1) * limit('group_size')) end
end

-- `state.longest_row` sets the size of a page. A row counts as at least a quarter of its span, since a call may name
-- just one row of each.
local function save_entries()
  local stored, deleted, longest = {}, {}, 0
  for entry, is_stored in pairs(M.changed) do
    local id = entry.id
    if is_stored then
      entry.id, entry.number, entry.first, entry.group, entry.trimmed = nil, nil, nil, nil, nil
      local text = cjson.encode(entry)
      stored[#stored + 1], stored[#stored + 2] = id, text
      longest = math.max(longest, (#text - #(entry.map or '')) / math.min(entry.rows or 1, 4))
    else
      deleted[#deleted + 1] = id
    end
  end
  in_pieces('HSET', M.ROWS, stored)
  in_pieces('HDEL', M.ROWS, deleted)
  if longest > recall('longest_row') then remember('longest_row', math.ceil(longest)) end
end

-- Calls `note_arrival` for each stage whose rows have changed their status.
function M.save(note_arrival)
  Cells.save()
  if not next(M.changed) then return end
  if state.revision then Revisions.note_changed_spans() end
  save_entries()
  local tallied, changes = M.tallied, Flow.changes_to_state()
  for stage, added in pairs(tallied) do
    for status, rows in pairs(added) do
      if rows ~= 0 and status ~= M.DONE then
        changes[#changes + 1], changes[#changes + 2] = status .. ' ' .. stage, int(M.rows_in(stage, status))
      end
    end
  end
  remember_all(changes)
  M.forget_all()
  for stage in pairs(tallied) do note_arrival(stage) end
  if state.redo_takers and Ending.is_finished() and not Supply.may_send_back() then wake('data') end
end

function at_end.object()
  Waiters.note_change() -- erasing or replacing cells frees bytes
  if next(M.changed) and state.generator then Paced.settle() end -- not in common scripts
  M.save(Waiters.note_arrival) -- not in common scripts
end
