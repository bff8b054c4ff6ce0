-- Ends each lease that holds one of the rows in rest(), so that its stage gets all of that lease's rows again.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('reissue', ByNumber.reissue_step, {stage = args.stage, total = 0, guard = args.guard})
