-- A table as the shared modules see it. marks.lua and budget.lua say what each function must do.

local Archiving = require('table.archiving')
local Cells = require('table.cells')
local Dropping = require('table.dropping')
local Leases = require('delivery.leases')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local Supply = require('table.supply')
local Trimming = require('table.trimming')
local M = ...

function M.groups() return Rows.stages() end

-- Returns a test of whether another stage might write what `stage` is waiting for. One that needs all the columns that
-- `stage` needs cannot, since it is waiting for them too.
function M.suppliers(stage)
  return function(other)
    local theirs = ' ' .. table.concat(Rows.needs(other) or {}, ' ') .. ' '
    for _, column in ipairs(Rows.needs(stage) or {}) do
      if not string.find(theirs, ' ' .. column .. ' ', 1, true) then return true end
    end
    return not Rows.declared[other]
  end
end

-- A row costs more the more cells and stages it has.
function M.page() return math.ceil(PAGE / math.max(1 + recall('longest_row') / 400, #M.groups() / 4)) end
function M.ready(stage) return Rows.rows_in(stage, Rows.WAITING) end
function M.most_ready() return limit('max_rows') or math.huge end
function M.room() return M.most_ready() - counter('items') end
function M.coming(stage) return Rows.needs(stage) and Rows.rows_in(stage, Rows.UNREADY) > 0 end

function M.stranded_by(stage, opened) return Supply.stranded_by(stage, opened) end

function M.may_return(stage) return Supply.may_get_rows_back(stage) end

function M.note_end(stage) Supply.note_remainder(stage) end

function M.has_lease_timeout() return setting('lease_timeout') ~= nil end

function M.lease_timeout(stage)
  if not M.has_lease_timeout() then return end
  return limit('lease_timeout') or tonumber(cjson.decode(setting('lease_timeout'))[stage] or '')
end

-- How many items budget.lua charges for the bookkeeping of some rows and cells. Every stage lists each row and each
-- group, and a cell has a record and a source of its own unless it is in a bundle.
function M.as_items(rows, cells)
  local stages = #M.groups()
  return math.ceil(rows * (1 + stages) / 4 + rows / limit('group_size') * (1 + stages) / 3 + cells / 2)
end
function M.stored() return M.as_items(counter('items'), Cells.stored()) end

function M.present(ids)
  local found = {}
  for _, id in ipairs(ids) do
    if Rows.span_at(id + 0) then found[#found + 1] = id end
  end
  return found
end

function M.span_of(id) return Rows.span_at(id + 0).id end

function M.spans_of(ids)
  local spans = Rows.spans_of(ids)
  for i = 1, #spans do spans[i] = spans[i].id end
  return spans
end

function M.width(id) return Rows.spans[id + 0].rows end
function M.size(id) return Rows.bytes_of(Rows.spans[id + 0]) end

function M.remove(ids)
  local bytes, first, after = 0, nil, nil
  for _, id in ipairs(ids) do
    local span = Rows.spans[id + 0]
    bytes = bytes + Rows.bytes_of(span)
    Rows.remove(span)
    if span.first ~= after then
      if first then Ranges.mark_freed(first, after - 1) end
      first = span.first
    end
    after = span.first + span.rows
  end
  if first then Ranges.mark_freed(first, after - 1) end
  return bytes
end

function M.close(stage, ids)
  for _, span in ipairs(Rows.spans_of(ids)) do
    Rows.set_status(span, stage, Rows.DONE)
    if state.archived == stage then Archiving.note_consumed(span) end -- not in common scripts
  end
end

function M.will_free_room() return counter('unarchived') > 0 end

function M.trim(page) Trimming.trim(page) end

-- A row that has used up its attempts stays as it is, so that nobody can take it before its group is dropped.
function M.offer(stage, ids, failed)
  local spent = {}
  for _, span in ipairs(Rows.spans_of(ids)) do
    if failed then span.tries[stage], Rows.changed[span] = (span.tries[stage] or 0) + 1, true end
    if failed and span.tries[stage] >= (limit('max_attempts') or math.huge) then
      spent[#spent + 1] = span.group.id
    else
      Rows.set_status(span, stage, Rows.WAITING)
    end
  end
  if #spent > 0 then Dropping.drop_failed(spent) end
end

function M.reject(_, id, outcome)
  Dropping.drop_group(Rows.number_at(id + 0), outcome)
  return true
end

-- A row in which the stage has left a partial cell is not done. It waits again, and its higher age puts it first.
function M.finishing(page, ids)
  local spans, ended = Rows.spans_of(ids), {}
  for _, span in ipairs(spans) do
    local again = Rows.is_left_partial(span, page.group)
    if again then
      span.age = span.age + 1
      Supply.note_small_groups()
      in_pieces('ZREM', Leases.uncommitted(page.team), Rows.ids_of({span}, {}))
    else
      ended[#ended + 1] = span
    end
    Rows.set_status(span, page.group, again and Rows.WAITING or Rows.DONE)
  end
  return #ended == #spans and ids or Rows.ids_of(ended, {})
end
