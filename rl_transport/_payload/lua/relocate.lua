-- Records that a payload has been copied from `old` to `new` or, if `new` is empty, that it is lost. "unwanted" means
-- that it was freed or moved meanwhile, so the caller must delete its copy.

local Ledger = require('payload.ledger')

local _, id = Ledger.parse_location(args.old)
call('SREM', PREFIX .. 'member:' .. ME .. ':moves', args.old .. ' ' .. SCOPE)
wake('data')
if call('HGET', Ledger.LEDGER, id) ~= args.old then return {'unwanted'} end
if args.new == '' then call('HSET', Ledger.LEDGER, id, 'lost') else Ledger.occupy(args.new) end
Ledger.vacate(args.old)
return {'moved'}
