-- Drops a version that the caller has found unreadable, counted as `outcome`.

local Versions = require('weights.versions')

if call('HEXISTS', Versions.VERSIONS, args.serial) == 0 then return {'ok'} end
for _, older in ipairs(call('ZREVRANGEBYSCORE', Versions.ORDER, '(' .. args.serial, '-inf', 'LIMIT', 0, PAGE / 4)) do
  Versions.keep_ordinal(older)
end
Versions.remove_version(args.serial, args.outcome)
return {'ok'}
