-- Notes that the caller has begun, or has stopped, to load a snapshot that must arrive whole. Until it stops, its own
-- calls evict nothing for want of bytes. Those of other handles do, so a loader that is killed leaves no limit lifted.

remember('loader', args.has_begun == 1 and ME or nil)
return {'ok'}
