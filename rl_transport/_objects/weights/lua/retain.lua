-- Takes the last version with this label out of the count towards `keep`. An earlier one that was retained under the
-- label could never be read again, so it is released.

local Versions = require('weights.versions')

local serial = Versions.labelled(args.label)
if not serial then return {'gone'} end
Versions.release(args.label)
Versions.keep_ordinal(serial)
call('ZREM', Versions.ORDER, serial)
call('ZADD', Versions.RETAINED, serial, serial)
call('HSET', Versions.RETAINED_LABELS, args.label, serial)
Versions.prune()
return {'ok'}
