-- Drops every row, lease and metric, and a finish. Row numbers that have been handed out so far cannot be used again.

local Archiving = require('table.archiving')
local ByNumber = require('table.by_number')
local Cells = require('table.cells')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Pacing = require('delivery.pacing')
local Ranges = require('delivery.ranges')
local Revisions = require('table.revisions')
local Rows = require('table.rows')
local Supply = require('table.supply')

Leases.clear_all()
Supply.forget_failures(Items.groups())
Rows.forget_all()
Archiving.clear()
Pacing.clear()
local size = limit('group_size')
remember('next', math.ceil(recall('next') / size) * size)
for _, field in ipairs({'has_rows', 'redo_takers', 'redo_targets', 'generator', 'trainer'}) do remember(field, nil) end
if state.numbering ~= 'indexed' then
  call('UNLINK', Ranges.FREED)
  if recall('next') > 0 then Ranges.mark_freed(0, recall('next') - 1) end
elseif call('EXISTS', Rows.ROWS) == 1 then -- indices come in any order, and those that were never used stay open
  local job = {}
  call('RENAME', Rows.ROWS, Jobs.scratch(job, 'cleared'))
  Jobs.start_job('free_cleared', ByNumber.free_cleared_step, job)
end
for _, stage in ipairs(Items.groups()) do
  remember('remainder ' .. stage, nil)
  call('UNLINK', Rows.waiting_spans(stage), Rows.whole_groups(stage))
  for _, status in ipairs({'u', Rows.WAITING, Rows.LEASED}) do remember(status .. ' ' .. stage, nil) end
end
call('UNLINK', Rows.ROWS, Cells.RECORDS, Cells.SOURCES, Rows.VERSIONS, Rows.REDONE)
remember('longest_row', nil)
remember('cells', nil)
Revisions.drop_revisions()
Jobs.start_job('clear_metrics', ByNumber.clear_metrics_step, {})
wake('cells')
return {'ok'}
