-- One page of the stored versions as "label serial", sorted as text, from the one after `after`. Reads only.

local Versions = require('weights.versions')

return {'ok', call('ZRANGEBYLEX', Versions.LABELS, '(' .. args.after, '+', 'LIMIT', 0, PAGE)}
