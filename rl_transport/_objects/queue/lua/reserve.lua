-- Admits a rollout of `version`, by default the trainer's, if the trainer can take both it and all the items that it
-- delays before they are too old. With `cancels`, it gives the reservation up instead. With "waiting" and "outdated",
-- the reply's `version` is the newest known. "outdated" means that the caller's is older than that, or abandoned.

local Ending = require('delivery.ending')
local Pacing = require('queue.pacing')
local Seats = require('run.seats')
local Stream = require('queue.stream')
local Writers = require('delivery.writers')

if args.cancels == 1 then
  Pacing.cancel(args.reservation)
  return {'ok'}
end
if Ending.is_finished() then return {'finished'} end
args.version = args.version or tonumber(state.version or '')
if not Stream.is_paced() then return {'ok', args.version and int(args.version)} end
args.version = args.version or 0

if Pacing.is_abandoned_version(args.version) then
  Seats.note_wait('pace')
  return {'outdated', state.version}
end

-- Weights that a worker has seen exist, even if the trainer has not read with their version yet.
local current = math.max(args.version, tonumber(state.newest or args.version), tonumber(state.version or args.version))
if current > tonumber(state.newest or current - 1) then
  remember('newest', current)
  wake('pace')
end
-- A trainer that resumes from a checkpoint publishes older weights before it reads, and may wait for their rollouts.
local latest = Pacing.ANY_VERSION
if args.version < current and Pacing.has_trainer_left() then current, latest = args.version, int(args.version) end
for each = args.version, current do
  if Pacing.outstanding(each == current and latest or int(each)) >= Pacing.capacity(each, current) then
    Seats.note_wait('pace')
    return {args.version < current and 'outdated' or 'waiting', int(current)}
  end
end
call('ZADD', Pacing.RESERVED, int(args.version), args.reservation)
call('HSET', PREFIX .. 'seat:' .. ME, 'reserves', 1)
Writers.note_writer()
return {'ok', int(args.version)}
