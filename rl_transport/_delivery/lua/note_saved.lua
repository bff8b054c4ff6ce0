-- Notes that a snapshot is of this buffer's own contents.

require('delivery.snapshots').note_held(args.fingerprint)
return {'ok'}
