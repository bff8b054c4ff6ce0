-- Admits a rollout of `version`, by default the trainer's, if the trainer can take both it and all the items that it
-- delays before they are too old. With `cancels`, it gives the reservation up instead. With "waiting" and "outdated",
-- the reply's `version` is the newest known. "outdated" means that the caller's is older than that, or abandoned.

local Ending = require('delivery.ending')
local Pacing = require('delivery.pacing')
local Reservations = require('queue.reservations')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

if args.cancels == 1 then
  Reservations.cancel(args.reservation)
  return {'ok'}
end
if Ending.is_finished() then return {'finished'} end
args.version = args.version or tonumber(state.version or '')
if not Pacing.is_paced() then return {'ok', args.version and int(args.version)} end
args.version = args.version or 0

local room, current, is_outdated = Pacing.room_for(args.version)
if room == 0 then
  Seats.note_wait('pace')
  return {is_outdated and 'outdated' or 'waiting', int(current)}
end
call('ZADD', Pacing.RESERVED, int(args.version), args.reservation)
call('HSET', PREFIX .. 'seat:' .. ME, 'reserves', 1)
Writers.note_writer()
return {'ok', int(args.version)}
