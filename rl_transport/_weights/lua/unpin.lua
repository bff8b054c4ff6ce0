-- Ends a read. Notes the label that the caller now `has`, or drops the version that it found unreadable, counted as
-- `outcome`. `on_host` has the serials of the versions in the shared memory of its host. A repeat changes nothing.

local Pins = require('delivery.pins')
local Presence = require('run.presence')
local Versions = require('weights.versions')

Pins.unpin(ME .. ' ' .. args.read)
if args.has ~= '' then call('HSET', PREFIX .. 'seat:' .. ME, 'version', args.has) end
if args.on_host ~= '' then call('HSET', Versions.ON_HOSTS, Presence.host_of(ME), args.on_host) end
if args.outcome ~= '' and call('HEXISTS', Versions.VERSIONS, args.serial) == 1 then
  Versions.remove_version(args.serial, args.outcome)
end
Versions.prune()
return {'ok'}
