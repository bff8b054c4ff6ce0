-- Lets others load. If the load `is_complete`, the rest of the arguments are each snapshot's origin and fingerprint.

local Snapshots = require('delivery.snapshots')

for i = REST, #ARGV, 2 do
  call('HSET', Snapshots.SOURCES, ARGV[i], ARGV[i + 1])
  Snapshots.note_held(ARGV[i + 1])
end
if state.restorer == MEMBER then
  remember('restorer', nil)
  if args.is_complete == 1 then remember('restoring', nil) end
end
return {'ok'}
