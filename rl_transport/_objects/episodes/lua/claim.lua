-- Gives back the numbers that a publisher has moved on from and, if `takes` is set, hands it the next number to play.
-- The first `done` numbers in rest() are those that it has moved on from, and it is still playing the others.
-- `is_unseen` says that it has not begun the last number that it was handed.

local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Parts = require('episodes.parts')
local Seats = require('run.seats')

local passed, busy, numbers = {}, {}, rest()
for i, number in ipairs(numbers) do
  if i <= args.done then
    Demand.give_back(number, args.worker, args.agent)
    passed[number] = true
  else
    busy[number] = true
  end
end
local seat = PREFIX .. 'seat:' .. ME
if args.takes == 0 then
  if args.is_unseen == 1 then call('HDEL', seat, 'playing') end
  return {'nothing'}
end
call('HDEL', seat, 'playing')
if Ending.is_finished(args.opened) then return {'finished'} end
call('SADD', Demand.HELPERS, args.worker .. ' ' .. args.agent)

local function hand_out(number, attempt)
  call('HSET', seat, 'playing', number, 'round', Current.round, 'began', int(now()))
  return {'number', number, attempt, Current.numbering()}
end

-- A claim belongs to the whole worker. If another of its agents has claimed a number, this agent plays that one too.
for _, number in ipairs(#Current.needed > 1 and Demand.wanted_with(Demand.claimed_by(args.worker)) or {}) do
  if not busy[number] and not Parts.part_of(Parts.stored_parts(number), args.worker, args.agent) then
    return hand_out(number, Demand.failures_of(number) + 1)
  end
end
local number, attempt = Claiming.claim_lowest(busy, passed, #numbers)
if not number then
  Seats.note_wait('request')
  return {'nothing'}
end
if #Current.needed > 1 then
  Parts.remove_parts(number, args.worker, true, 'dropped_discarded') -- left from an earlier try
  Current.announce(args.worker)
end
return hand_out(number, attempt)
