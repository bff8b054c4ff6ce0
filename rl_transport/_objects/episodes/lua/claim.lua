-- Gives back the numbers that a publisher has moved on from and, if `takes` is set, hands it the next number to play.
-- The first `done` numbers in rest() are those that it has moved on from, and it is still playing the others.
-- `is_unseen` says that it has not begun the last number that it was handed.

local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Parts = require('episodes.parts')

local passed, busy, numbers = {}, {}, rest()
for i, number in ipairs(numbers) do
  if i <= args.done then
    Demand.give_back(number, args.worker, args.agent)
    passed[number] = true
  else
    busy[number] = true
  end
end
if args.is_unseen == 1 then Claiming.stop_playing() end
if args.takes == 0 then return {'nothing'} end
if Ending.is_finished(args.opened) then
  Claiming.stop_playing()
  return {'finished'}
end
Demand.note_helper()

-- A claim belongs to the whole worker. If another of its agents has claimed a number, this agent plays that one too.
for _, number in ipairs(#Current.needed > 1 and Demand.wanted_with(Demand.claimed_by(args.worker)) or {}) do
  if not busy[number] and not Parts.part_of(Parts.stored_parts(number), args.worker, args.agent) then
    return Claiming.hand_out(number, Demand.failures_of(number) + 1)
  end
end
local number, attempt = Claiming.claim_lowest(busy, passed, #numbers)
if number and #Current.needed > 1 then
  Parts.remove_parts(number, args.worker, true, 'dropped_discarded') -- left from an earlier try
  Current.announce(args.worker)
end
return Claiming.hand_out(number, attempt)
