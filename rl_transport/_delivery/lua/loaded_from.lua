-- Lists the snapshots that a buffer was loaded from, each as its origin and its fingerprint.

return {'ok', call('HGETALL', require('delivery.snapshots').SOURCES)}
