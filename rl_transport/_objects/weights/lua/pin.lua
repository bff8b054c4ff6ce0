-- Reads a version and pins it: the last with this `label`, or else the newest, if its serial is later than `after` and
-- its label is at least `min_version`. A repeat moves the same pin.
-- Only a caller that `trains` gets an earlier launch's version as the newest. Any other is told "earlier".

local Pins = require('delivery.pins')
local Seats = require('run.seats')
local Versions = require('weights.versions')

local serial
if args.label == '' then serial = Versions.newest() else serial = Versions.labelled(args.label) end
if args.label == '' and args.trains == 0 and serial and tonumber(serial) <= recall('earlier') then
  Seats.note_wait('version')
  return {'earlier'}
end
local label, _, _, of_pieces = Versions.parse_version(serial and call('HGET', Versions.VERSIONS, serial) or '')
if not serial or tonumber(serial) <= args.after or tonumber(label) < (args.min_version or -math.huge) then
  if args.after == 0 and args.label == '' then
    Seats.note_wait(args.min_version and 'version ' .. int(args.min_version) or 'version')
  end
  return {'none'}
end
Pins.unpin(ME .. ' ' .. args.read)
Pins.pin(ME .. ' ' .. args.read, {serial})
return {'ok', serial, label, Versions.ordinal(serial), call('HGET', Versions.RECORDS, serial),
  of_pieces ~= '' and 1 or 0, of_pieces ~= '' and Versions.some_retained() or {}}
