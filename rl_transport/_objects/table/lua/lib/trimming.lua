-- Groups of varying size. The rows that a stage has not written are freed, but a group that is redone needs them again.
-- So a group that `is_trimmed` has an entry "ug<number>", with each such span as {offset, rows, cells, by, done}.
-- `by` is the stage that has trimmed it off, and `done` lists those that had finished it. Its cells go with the group.

local Dropping = require('table.dropping')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local Supply = require('table.supply')
local M = ...

local function set_aside(span, stage)
  local group, done = span.group, {}
  for each, status in pairs(span.stages) do done[#done + 1] = status == Rows.DONE and each or nil end
  local entry = Rows.trimmed_off(group)
  table.insert(entry.spans, {offset = span.first % #group.map, rows = span.rows, cells = span.cells, by = stage,
    done = done})
  group.is_trimmed, Rows.changed[entry], span.cells = true, true, {}
  Marks.discard({span.id}, 'dropped_unused')
end

-- What an earlier attempt wrote may have let the later stages take a row. If they all have, it is too late to trim it.
local function has_gone_on(span, stage)
  local taken, has_gone = span.group.taken or {}, false
  for _, other in ipairs(Rows.stages()) do
    local status = span.stages[other]
    if status ~= Rows.LEASED and status ~= Rows.DONE then return false end
    has_gone = has_gone or tonumber(taken[other] or 0) > tonumber(taken[stage] or math.huge)
  end
  return has_gone
end

-- A group that loses all its rows is dropped by name.
function M.trim(page)
  local unused, groups, ids = {}, {}, {}
  for _, span in ipairs(Rows.spans_of(page.ids)) do
    local is_unused = span.stages[page.group] == Rows.LEASED and not (span.filled and span.filled[page.group])
    if is_unused and not Rows.is_left_partial(span, page.group) and not has_gone_on(span, page.group) then
      if not unused[span.group] then groups[#groups + 1] = span.group end
      add_to(unused, span.group, span)
    end
  end
  for _, group in ipairs(groups) do
    local before = #ids
    if #Rows.ids_of(unused[group], ids) - before == group.living then
      Dropping.drop_group(group.number, 'dropped_unused')
    else
      for _, span in ipairs(unused[group]) do set_aside(span, page.group) end
    end
  end
  if #ids == 0 then return end
  Marks.spend_on(#ids)
  in_pieces('ZREM', Leases.uncommitted(page.team), ids)
  Supply.note_small_groups()
  if state.reading then wake('cells') end
end

local function bring_back(group, trimmed)
  local span = Rows.add_span({cells = trimmed.cells, stages = {}, tries = {}, age = 0}, group,
    group.number * #group.map + trimmed.offset, trimmed.rows)
  Ranges.unmark_freed(span.first, span.first + span.rows - 1)
  group.living = group.living + span.rows
  count('produced', span.rows)
  count('items', span.rows)
  local is_done, ids = {}, Rows.ids_of({span}, {})
  for _, stage in ipairs(trimmed.done) do is_done[stage] = true end
  for _, stage in ipairs(Rows.stages()) do
    span.stages[stage] = Rows.DONE -- as the group has counted it since it left
    if is_done[stage] then Marks.mark(stage, ids, 'consumed') else Rows.set_status(span, stage, Rows.UNREADY) end
  end
  Marks.spend_on(span.rows)
  return span
end

-- Stores the rows again that `stage` has trimmed off a group, and adds their spans to a list. The caller has the stages
-- look at them.
function M.restore(group, stage, spans)
  if not group.is_trimmed then return end
  local entry, others = Rows.trimmed_off(group), {}
  for _, trimmed in ipairs(entry.spans) do
    if trimmed.by == stage then spans[#spans + 1] = bring_back(group, trimmed) else others[#others + 1] = trimmed end
  end
  entry.spans, Rows.changed[entry], group.is_trimmed = others, #others > 0, #others > 0 or nil
end
