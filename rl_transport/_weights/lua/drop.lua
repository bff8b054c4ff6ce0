-- Drops a version that the caller has found unreadable, counted as `outcome`.

local Versions = require('weights.versions')

if call('HEXISTS', Versions.VERSIONS, args.serial) == 1 then Versions.remove_version(args.serial, args.outcome) end
return {'ok'}
