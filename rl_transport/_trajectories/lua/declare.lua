-- Stores the layout of steps unless there is one, and gives the caller a number under which to write.

local Limiter = require('delivery.limiter')
local Log = require('trajectories.log')

call('SET', Log.LAYOUT, args.layout, 'NX')
remember('sources', recall('sources') + 1)
return {'ok', state.sources, Log.window(select(2, Limiter.owed()))}
