-- Counts the version that is retained under this label, if any, towards `keep` again.

local Versions = require('weights.versions')

Versions.release(args.label)
Versions.prune()
return {'ok'}
