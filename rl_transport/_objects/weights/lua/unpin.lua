-- Ends a read, and notes the label and the `ordinal` of the version that the caller now `has`. `on_host` has the
-- serials of the versions in the shared memory of its host. It counts as a call, so that the reader notices if the
-- server loses what it has read.

local Pins = require('delivery.pins')
local Presence = require('run.presence')
local Versions = require('weights.versions')

call('HINCRBY', PREFIX .. 'member:' .. MEMBER .. ':lanes', 'calls', 1)
local unpinned = Pins.unpin(ME .. ' ' .. args.read)[1]
if args.has ~= '' then
  call('HSET', PREFIX .. 'seat:' .. ME, 'version', args.has, 'ordinal', args.ordinal)
  call('ZADD', Versions.LOADED, args.ordinal, ME)
  wake('loaded')
end
if args.on_host ~= '' then call('HSET', Versions.ON_HOSTS, Presence.host_of(ME), args.on_host) end
-- The newest version never waits to be freed, and nearly every read is of that.
if unpinned and unpinned ~= state.serial then Versions.prune() end
return {'ok'}
