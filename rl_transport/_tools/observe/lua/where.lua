-- A payload's present location, or nothing if it has been freed.

local Ledger = require('payload.ledger')

return {'ok', call('HGET', Ledger.LEDGER, args.id)}
