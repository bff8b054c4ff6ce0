-- Frees the groups of the rows in rest(), counted as `outcome`.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('drop', ByNumber.drop_step, {outcome = args.outcome, guard = args.guard})
