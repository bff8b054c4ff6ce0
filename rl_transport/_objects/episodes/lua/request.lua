-- Records numbers as wanted and announces them. With `again`, any worker may play them, whoever
-- has claimed them. Stored and freed numbers are passed over.

local Demand = require('episodes.demand')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('request', Demand.request_step, {again = args.again == 1})
