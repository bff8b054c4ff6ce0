-- Freeing a group, in whichever stage it is.

local Archiving = require('table.archiving')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local M = ...

M.DROPS = OBJECT .. 'drops' -- the groups that were dropped last, each as "outcome row version row version ..."

local function note_drop(spans, ids, outcome)
  local words = {outcome}
  for i, is_retained in ipairs(in_pieces('SMISMEMBER', Marks.RETAINED, ids)) do
    for _, id in ipairs(is_retained == 0 and Rows.ids_of({spans[i]}, {}) or {}) do
      words[#words + 1] = id .. ' ' .. (Rows.version_of(spans[i]) or '-')
    end
  end
  if #words == 1 then return end
  call('LPUSH', M.DROPS, table.concat(words, ' '))
  call('LTRIM', M.DROPS, 0, math.min(1000, math.ceil(64000 / limit('group_size'))) - 1)
end

local has_woken = false
function M.drop_group(number, outcome)
  local group, size = Rows.group(number), limit('group_size')
  local first, last = number * size, (number + 1) * size - 1
  spend(1)
  if not group and (Ranges.freed_until(first) or -1) >= last then return end
  Rows.use_up(last)
  Marks.spend_on(size)
  if group then
    local spans, ids = Rows.spans_in(group), {}
    for i, span in ipairs(spans) do ids[i] = span.id end
    note_drop(spans, ids, outcome)
    if state.archived then Archiving.note_dropped(spans, ids, outcome) end
    Marks.discard(ids, outcome)
  else
    Ranges.mark_freed(first, last)
  end
  if not has_woken then wake('cells') end
  has_woken = true
end

function M.drop_failed_step(job)
  M.drop_group(Rows.number_of(table.remove(job.names)), 'dropped_failed')
  return #job.names == 0
end

-- Drops the groups with these names, which have used up their attempts.
function M.drop_failed(names) Jobs.start_job('drop_failed', M.drop_failed_step, {names = names}) end
