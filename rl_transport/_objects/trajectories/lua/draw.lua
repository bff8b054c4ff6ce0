-- Grants a paced learner the right to draw at least `size` samples, and up to `most`. A size of 0 says that it has no
-- start to draw, although it has read the log up to `cursor`; the next chunk is then let in whatever the pacing says.
-- If nothing is granted, the status says why, or that the caller should wait.

local Ending = require('delivery.ending')
local Limiter = require('delivery.limiter')
local Log = require('trajectories.log')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

local balance, _, slack = Limiter.owed()
if args.size > 0 then
  local available = balance and math.floor(balance + slack) or args.most
  if available >= args.size then
    -- Other learners need their share of what is available.
    local granted = math.max(args.size, math.min(args.most, math.floor(available / 4)))
    remember('samples', recall('samples') + granted)
    remember('wanted', nil)
    Limiter.wake_writers()
    return {'ok', int(granted)}
  end
  remember('wanted', math.max(args.size, recall('wanted')))
elseif args.cursor ~= (state.last or '') and call('XLEN', Log.LOG) > 0 then
  return {'behind_log'}
elseif state.is_full and counter('items') < limit('min_steps') then
  return {'full'}
else
  remember('is_starved', 1)
end
if Ending.is_finished() then return {'finished'} end
if Writers.failures_since(tonumber(args.opened)) then return {'workers_failed'} end
if balance then wake('room') end
Seats.note_wait('samples')
return {'waiting'}
