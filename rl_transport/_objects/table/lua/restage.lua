-- Takes the rows in rest() out of a stage's leases, whoever holds them. With `done`, the stage has then completed them.
-- Otherwise they are offered to it as if it had never had them.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')

if not Marks.has_group(args.stage) then return {'no_stage'} end
return Jobs.reply_with_job('restage', ByNumber.restage_step,
  {stage = args.stage, done = args.done == 1, guard = args.guard})
