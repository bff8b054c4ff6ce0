-- Counts the other handles that have read the version with this `serial`, or a later one. "workers_failed" means that
-- too few are left to make up that many `readers`, and that one has failed and has not been replaced in time.

local Launches = require('run.launches')
local Presence = require('run.presence')
local Seats = require('run.seats')
local Versions = require('weights.versions')

local ordinal = Versions.ordinal(args.serial)
local has_it_too = tonumber(call('ZSCORE', Versions.LOADED, ME) or 0) >= tonumber(ordinal)
local loaded = call('ZCOUNT', Versions.LOADED, ordinal, '+inf') - (has_it_too and 1 or 0)
call('HDEL', PREFIX .. 'seat:' .. ME, 'wait')
if loaded >= args.readers then return {'ok', loaded} end

local reads = call('SISMEMBER', OBJECT .. 'readers', ME)
if call('SCARD', OBJECT .. 'readers') - reads < args.readers then
  local at, note = string.match(call('GET', Versions.FAILED_READER) or '', '^(%d+) (.*)$')
  if at and tonumber(at) >= Launches.failures_count_from(args.opened)
    and now() >= at + Presence.replacement_timeout() then return {'workers_failed', loaded, note} end
  local loss = Launches.losses()[1]
  if loss and call('SCARD', OBJECT .. 'readers') - reads == loaded
    and loaded + call('HLEN', Launches.LOST) >= args.readers then return {'workers_failed', loaded, loss.cause} end
end
Seats.note_wait('readers ' .. int(args.readers))
return {'waiting', loaded}
