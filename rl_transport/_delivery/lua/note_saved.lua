-- Notes that a snapshot is of this buffer's own contents.

local Snapshots = require('delivery.snapshots')

Snapshots.note_held(args.fingerprint)
return {'ok'}
