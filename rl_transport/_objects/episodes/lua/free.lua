-- Frees ascending numbers, stored or not, counting what was stored under `outcome`. Does nothing
-- if there has been a restart since `round`.

local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Jobs = require('run.jobs')

if args.round ~= '' and args.round ~= Current.round then return {'ok'} end
return Jobs.reply_with_job('free', Demand.free_step, {outcome = args.outcome})
