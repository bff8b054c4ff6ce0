-- Lists the snapshots that a buffer was loaded from, each as its origin and its fingerprint.

local Snapshots = require('delivery.snapshots')

return {'ok', call('HGETALL', Snapshots.SOURCES)}
