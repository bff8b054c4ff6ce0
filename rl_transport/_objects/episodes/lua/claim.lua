-- Gives back the numbers that a publisher has moved on from and, if `takes` is set, hands it the next number to play.
-- The first `done` numbers in rest() are those that it has moved on from, and it is still playing the others.

local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Parts = require('episodes.parts')
local Seats = require('run.seats')

local passed, busy = {}, {}
for i, number in ipairs(rest()) do
  if i <= args.done then
    Demand.give_back(number, args.worker, args.agent)
    passed[number] = true
  else
    busy[number] = true
  end
end
if args.takes == 0 then return {'nothing'} end
local seat = PREFIX .. 'seat:' .. ME
call('HDEL', seat, 'playing')
if Ending.is_finished(args.opened) then return {'finished'} end
call('SADD', Demand.HELPERS, args.worker .. ' ' .. args.agent)

local function hand_out(number)
  call('HSET', seat, 'playing', number, 'round', Current.round, 'began', int(now()))
  return {'number', number, Demand.failures_of(number) + 1, Current.numbering()}
end

-- A claim belongs to the whole worker. If another of its agents has claimed a number, this agent plays that one too.
if #Current.needed > 1 then
  for _, number in ipairs(Demand.wanted_with(Demand.claimed_by(args.worker))) do
    if not busy[number] and not Parts.part_of(Parts.stored_parts(number), args.worker, args.agent) then
      return hand_out(number)
    end
  end
end

-- Picks the lowest number, but one that has just been given back comes last. Otherwise a worker that skips a number
-- would be handed it again and again, and never get to the others.
local best
for _, pool in ipairs({args.worker, not Demand.is_vacant(tonumber(args.worker)) and Demand.ANYONE or nil}) do
  for _, number in ipairs(call('ZRANGEBYSCORE', Demand.WANTED, pool, pool, 'LIMIT', 0, args.done + #ARGV - REST + 2)) do
    if not busy[number] and (not best or (passed[best] and not passed[number])
      or (passed[best] == passed[number] and tonumber(number) < tonumber(best))) then
      best = number
    end
  end
end
if not best then
  Seats.note_wait('request')
  return {'nothing'}
end
call('ZADD', Demand.WANTED, Demand.claimed_by(args.worker), best)
if #Current.needed > 1 then
  Parts.remove_parts(best, args.worker, true, 'dropped_discarded') -- left from an earlier try
  Current.announce(args.worker)
end
return hand_out(best)
