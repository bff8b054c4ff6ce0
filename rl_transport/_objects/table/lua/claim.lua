-- Leases the rows in rest() to the caller, all or none. With `below`, it is refused once the stage has leased or done
-- that many of the stored rows.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Rows = require('table.rows')

if not Marks.has_group(args.stage) then return {'no_stage'} end
if args.below then
  local untouched = Rows.rows_in(args.stage, Rows.UNREADY) + Rows.rows_in(args.stage, Rows.WAITING)
  if counter('items') - untouched >= args.below then return {'refused'} end
end
return Jobs.reply_with_job('claim', ByNumber.claim_step, {stage = args.stage})
