-- Frees numbers, stored or not, counting what was stored under `outcome`. They are those from `first` to `last`, or
-- else those in rest(), which ascend. Does nothing if there has been a restart since `round`.

local Current = require('episodes.current')
local Freeing = require('episodes.freeing')
local Jobs = require('run.jobs')

if args.round ~= '' and args.round ~= Current.round then return {'ok'} end
local job = {outcome = args.outcome, first = args.first and int(args.first), last = args.last and int(args.last)}
return Jobs.reply_with_job('free', Freeing.free_step, job)
