-- Replaces the layout by a wider one, unless another writer has changed it first. The reply has the one that holds.

local Log = require('trajectories.log')

if (Log.stored_layout() or args.known) == args.known then Log.store_layout(args.wider) end
return {'ok'}
