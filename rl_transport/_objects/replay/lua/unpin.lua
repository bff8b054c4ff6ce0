-- Ends a read, and removes the items in rest(), each of which is followed by its outcome.

local Items = require('replay.items')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('unpin', Items.unpin_step,
  {read = ME .. ' ' .. args.read, failed = args.failed == 1, page = 0})
