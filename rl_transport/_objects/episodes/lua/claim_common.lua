-- The usual claim: the only agent of a worker is playing nothing, and has no number to give back.

local Claiming = require('episodes.claiming')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Gate = require('run.gate')

local done, more = ARGV[REST], ARGV[REST + 1]
if more or args.takes == 0 or state.needed ~= args.agent or Ending.is_finished(args.opened)
  or (done and (args.done == 0 or call('ZSCORE', Demand.WANTED, done))) then return end
Gate.allow_over_maxmemory()
Demand.note_helper()
return table.concat(Claiming.hand_out(Claiming.claim_lowest()), ' ')
