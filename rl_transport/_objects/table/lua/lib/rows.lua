-- A table's rows. Its stages are the groups of marks.lua; here a "group" is `group_size` rows,
-- which come into being together.
--
-- A row is {cells, stages, tries, age, version}. `stages` has its status for each stage: UNREADY, WAITING, LEASED or
-- DONE. `tries` counts each stage's failed attempts, and `age` how often it has come back with a partial cell.
-- `version` is the lowest that it was given. If it was given several, `newest` is the highest.
--
-- A group is stored under "g<number>" as {cells, living, age, waiting, absent}. These are its shared cells, how many
-- of its rows are stored, their highest age, and for each stage how many are WAITING and how many UNREADY or LEASED.
-- Once it has them, `top` is the highest version of its rows, and `taken` and `ended` say what the last source was when
-- each stage first took the group and when it finished it. `repeats` has the stages that `redo` has made do it again.
--
-- A cell is {size, source, length, unfinished, start}. Its source is the record that holds its value. If that is a
-- bundle, the cell begins at `start` in it. `unfinished` is '' for a whole cell. For a partial cell it is the stage
-- that is to continue it, or '@' if its writer had not leased the row. A cell that has replaced another also has
-- the `first source` of its column. Sources are numbered in the order of writing. `length` is that of the first axis,
-- and is followed by ":tokens" if the cell has another number of tokens, or by "?" if they cannot be counted.

local Ending = require('delivery.ending')
local Items = require('table.items')
local Marks = require('delivery.marks')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Revisions = require('table.revisions')
local Supply = require('table.supply')
local Waiters = require('delivery.waiters')
local M = ...

M.ROWS = OBJECT .. 'rows'
M.RECORDS = OBJECT .. 'records' -- source -> record
M.SOURCES = OBJECT .. 'sources' -- source -> "cells payload"
M.VERSIONS = OBJECT .. 'versions' -- group -> its `top`
M.REDONE = OBJECT .. 'redone' -- the groups that have `repeats`
M.DROPS = OBJECT .. 'drops' -- the groups that were dropped last, each as "outcome row version row version ..."
-- A cell is a list, which is stored shorter.
M.SIZE, M.SOURCE, M.LENGTH, M.UNFINISHED, M.START, M.FIRST_SOURCE = 1, 2, 3, 4, 5, 6
M.UNREADY, M.WAITING, M.LEASED, M.DONE = nil, 'w', 'l', 'd'
local IS_ABSENT = {u = 1, l = 1}
-- Both hold padded numbers, oldest first.
function M.waiting_rows(stage) return OBJECT .. 'waiting:' .. stage end
function M.whole_groups(stage) return OBJECT .. 'whole:' .. stage end

M.loaded, M.changed, M.tallied = {}, {}, {}
-- A row or a group, or false. `text` is what is stored for it, if the caller has that at hand.
function M.entry(id, text)
  if M.loaded[id] == nil then
    if text == nil then text = call('HGET', M.ROWS, id) end
    M.loaded[id] = text and cjson.decode(text)
  end
  return M.loaded[id]
end

local group_names = {}
function M.group_of(id)
  group_names[id] = group_names[id] or 'g' .. int(math.floor(tonumber(id) / limit('group_size')))
  return group_names[id]
end
function M.rows_of(group)
  local ids, size = {}, limit('group_size')
  for i = 1, size do ids[i] = int(tonumber(string.sub(group, 2)) * size + i - 1) end
  return ids
end
function M.cell_of(id, column) return M.entry(id).cells[column] or M.entry(M.group_of(id)).cells[column] end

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
  Items.groups()
  if M.needed[stage] == nil then
    local asked = state['needs ' .. stage]
    M.needed[stage] = M.declared[stage] ~= '*' and M.declared[stage] or (asked and split(asked)) or false
  end
  return M.needed[stage]
end

function M.lacks(id, stage)
  local missing = {}
  for _, column in ipairs(M.needs(stage) or {'*'}) do
    local cell = M.cell_of(id, column)
    if not cell or (cell[M.UNFINISHED] ~= '' and cell[M.UNFINISHED] ~= stage) then missing[#missing + 1] = column end
  end
  return missing
end

-- `tallied` has, by stage and status, how many rows this script has added.
function M.rows_in(stage, status)
  return recall((status or 'u') .. ' ' .. stage) + (M.tallied[stage] and M.tallied[stage][status or 'u'] or 0)
end
function M.add_rows(stage, status, amount)
  local added = M.tallied[stage] or {u = 0, w = 0, l = 0, d = 0}
  M.tallied[stage], added[status or 'u'] = added, added[status or 'u'] + amount
end

M.queued = {} -- stage -> row -> its new score among the waiting, or false
function M.save_waiting()
  for stage, rows in pairs(M.queued) do
    local joining, leaving = {}, {}
    for id, score in pairs(rows) do
      local name = pad(id)
      if score then joining[#joining + 1], joining[#joining + 2] = score, name else leaving[#leaving + 1] = name end
    end
    in_pieces('ZADD', M.waiting_rows(stage), joining)
    in_pieces('ZREM', M.waiting_rows(stage), leaving)
  end
  M.queued = {}
end

M.versions = {} -- group -> its new `top`, or false
function M.save_versions()
  local raised, gone = {}, {}
  for name, top in pairs(M.versions) do
    if top then raised[#raised + 1], raised[#raised + 2] = top, name else gone[#gone + 1] = name end
  end
  in_pieces('ZADD', M.VERSIONS, raised)
  in_pieces('ZREM', M.VERSIONS, gone)
  M.versions = {}
end

function M.note_version(id, version)
  local row, name = M.entry(id), M.group_of(id)
  if row.version == version then return end
  local newest = row.newest or row.version
  if newest then row.newest = tonumber(newest) > tonumber(version) and newest or version end
  if not row.version or tonumber(version) < tonumber(row.version) then row.version = version end
  M.changed[id] = true
  local group = M.entry(name)
  if not group.top or (group.top ~= version and tonumber(group.top) < tonumber(version)) then
    group.top, M.versions[name], M.changed[name] = version, version, true
  end
end

function M.has_finished(group, stage) return group.absent[stage] == 0 and group.waiting[stage] == 0 end

function M.set_status(id, stage, status)
  local row = M.loaded[id] or M.entry(id)
  local before = row.stages[stage]
  if before == status then return end
  local name = group_names[id] or M.group_of(id)
  local group = M.loaded[name] or M.entry(name)
  row.stages[stage], M.changed[id], M.changed[name] = status, true, true
  Waiters.note_arrival(stage)
  M.add_rows(stage, before, -1)
  M.add_rows(stage, status, 1)
  if before == M.WAITING or status == M.WAITING then
    M.queued[stage] = M.queued[stage] or {}
    M.queued[stage][id] = status == M.WAITING and (row.age == 0 and '0' or int(-row.age))
  end
  local absent, waiting = group.absent[stage] or limit('group_size'), group.waiting[stage] or 0
  local was_whole = absent == 0 and waiting > 0
  absent = absent - (IS_ABSENT[before or 'u'] or 0) + (IS_ABSENT[status or 'u'] or 0)
  waiting = waiting - (before == M.WAITING and 1 or 0) + (status == M.WAITING and 1 or 0)
  group.absent[stage], group.waiting[stage], group.age = absent, waiting, math.max(group.age, row.age)
  local moment = status == M.LEASED and 'taken' or absent + waiting == 0 and 'ended'
  if moment and (moment == 'ended' or not (group.taken and group.taken[stage])) then
    group[moment] = group[moment] or {}
    group[moment][stage] = recall('source')
  end
  if absent == 0 and waiting > 0 then
    call('ZADD', M.whole_groups(stage), int(-group.age), pad(string.sub(name, 2)))
  elseif was_whole then
    call('ZREM', M.whole_groups(stage), pad(string.sub(name, 2)))
  end
end

local NEVER = {'*'}
local function is_ready(id, stage)
  local own, shared = M.entry(id).cells, M.entry(group_names[id] or M.group_of(id)).cells
  local columns = M.needed[stage] or M.needs(stage) or NEVER
  for i = 1, #columns do
    local cell = own[columns[i]] or shared[columns[i]]
    if not cell or (cell[M.UNFINISHED] ~= '' and cell[M.UNFINISHED] ~= stage) then return false end
  end
  return true
end

function M.reconsider(id, stage)
  local status = (M.loaded[id] or M.entry(id)).stages[stage]
  if status ~= M.UNREADY and status ~= M.WAITING then return end
  local due = is_ready(id, stage) and M.WAITING or M.UNREADY
  if due ~= status then M.set_status(id, stage, due) end
end

local released = {} -- source -> how many of its cells have gone in this script

-- `state.cells` counts the cells of the sources from `state.counted_from` on. An earlier release stored any others.
M.added_cells = 0 -- in this script
function M.cells_stored() return recall('cells') + M.added_cells end
function M.count_cell(cell)
  if not state.counted_from then remember('counted_from', cell[M.SOURCE]) end
  M.added_cells = M.added_cells + 1
end

-- Returns the cell's bytes.
function M.release(cell)
  if tonumber(cell[M.SOURCE]) >= tonumber(state.counted_from or math.huge) then M.added_cells = M.added_cells - 1 end
  released[cell[M.SOURCE]] = (released[cell[M.SOURCE]] or 0) + 1
  return tonumber(cell[M.SIZE])
end

local function free_sources()
  local sources, kept, emptied = {}, {}, {}
  for source in pairs(released) do sources[#sources + 1] = source end
  for i, text in ipairs(in_pieces('HMGET', M.SOURCES, sources)) do
    local source, cells, payload = sources[i], string.match(text or '', '^(%d+) (%S+)$')
    if cells and tonumber(cells) > released[source] then
      kept[#kept + 1], kept[#kept + 2] = source, int(cells - released[source]) .. ' ' .. payload
    elseif cells then
      emptied[#emptied + 1] = source
      Payloads.free(payload)
    end
  end
  in_pieces('HSET', M.SOURCES, kept)
  in_pieces('HDEL', M.SOURCES, emptied)
  in_pieces('HDEL', M.RECORDS, emptied)
  released = {}
end

-- Returns the bytes of the cells.
function M.delete_entry(id)
  local bytes = 0
  for _, cell in pairs(M.entry(id).cells) do bytes = bytes + M.release(cell) end
  if M.entry(id).top then M.versions[id] = false end
  if M.entry(id).repeats then call('SREM', M.REDONE, id) end
  M.loaded[id], M.changed[id] = false, true
  return bytes
end

-- Makes sure that allocate() never hands out this row or the rest of its group, since callers may pick their own
-- numbers.
function M.use_up(id)
  local size = limit('group_size')
  if tonumber(id) >= recall('next') then remember('next', (math.floor(tonumber(id) / size) + 1) * size) end
end

local function note_drop(ids, outcome)
  local words = {outcome}
  for i, is_retained in ipairs(in_pieces('SMISMEMBER', Marks.RETAINED, ids)) do
    if is_retained == 0 then words[#words + 1] = ids[i] .. ' ' .. (M.entry(ids[i]).version or '-') end
  end
  if #words == 1 then return end
  call('LPUSH', M.DROPS, table.concat(words, ' '))
  call('LTRIM', M.DROPS, 0, math.min(1000, math.ceil(64000 / limit('group_size'))) - 1)
end

local has_dropped = false
function M.drop_group(name, outcome)
  local first, size = tonumber(string.sub(name, 2)) * limit('group_size'), limit('group_size')
  spend(1)
  if not M.entry(name) and (Ranges.freed_until(first) or -1) >= first + size - 1 then return end
  local ids = M.rows_of(name)
  M.use_up(ids[#ids])
  Marks.spend_on(size)
  local stored = Items.present(ids)
  note_drop(stored, outcome)
  Marks.discard(stored, outcome)
  Ranges.mark_freed(tonumber(ids[1]), tonumber(ids[#ids]))
  has_dropped = true
end

M.removed = {}
local function save_removed()
  table.sort(M.removed)
  Ranges.mark_all_freed(M.removed)
  M.removed = {}
end

function at_end.object()
  Waiters.note_change() -- erasing or replacing cells frees bytes
  if state.revision and next(M.changed) then Revisions.note_changed_rows() end
  local stored, deleted, longest = {}, {}, 0
  for id in pairs(M.changed) do
    if M.loaded[id] then
      stored[#stored + 1], stored[#stored + 2] = id, cjson.encode(M.loaded[id])
      longest = math.max(longest, #stored[#stored])
    else
      deleted[#deleted + 1] = id
    end
  end
  in_pieces('HSET', M.ROWS, stored)
  in_pieces('HDEL', M.ROWS, deleted)
  for stage, added in pairs(M.tallied) do
    for status, rows in pairs(added) do
      if rows ~= 0 and status ~= M.DONE then remember(status .. ' ' .. stage, M.rows_in(stage, status)) end
    end
  end
  if longest > 0 and longest > recall('longest_row') then remember('longest_row', longest) end
  if M.added_cells ~= 0 then remember('cells', M.cells_stored()) end
  if has_dropped then wake('cells') end
  if state.redo_takers and next(M.changed) and Ending.is_finished() and not Supply.may_send_back() then wake('data') end
  M.changed, M.tallied, has_dropped, M.added_cells = {}, {}, false, 0
  M.save_waiting()
  M.save_versions()
  save_removed()
  free_sources()
end
