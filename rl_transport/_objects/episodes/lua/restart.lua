-- Drops every episode, request, claim and finish, and starts a new round. The numbers below `at` count as freed.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Ledger = require('payload.ledger')
local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local Workers = require('episodes.workers')

count('dropped_discarded', counter('items'))
count('items', -counter('items'))
count('bytes', -counter('bytes'))
Ledger.free_all()
call('UNLINK', Index.SINGLES, Index.BLOCKS, Parts.BUNDLES, Ranges.FREED, Parts.CURSORS, Parts.NAMED, Demand.WANTED,
  Demand.AWAITED, Demand.FAILURES, Budget.BLOCKED, Workers.AGENTS)
if args.at > 0 then Ranges.mark_freed(0, args.at - 1) end
Ending.reopen()
remember('short', nil)
remember('slack', nil)
remember('round', Current.round + 1)
Current.round = state.round
return Jobs.reply_with_job('restart', Workers.restart_step, {})
