-- Frees the cells in `columns` of the rows in rest(). Cells that a group shares stay.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('erase', ByNumber.erase_step, {columns = split(args.columns), guard = args.guard})
