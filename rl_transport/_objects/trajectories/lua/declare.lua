-- Stores the layout of steps unless there is one, and gives the caller a number under which to write.

local Limiter = require('delivery.limiter')
local Log = require('trajectories.log')
local Memory = require('trajectories.memory')

if not Log.stored_layout() then Log.store_layout(args.layout) end
remember('sources', recall('sources') + 1)
Memory.measure(0)
return {'ok', state.sources, Log.window(select(2, Limiter.owed())), int(Memory.budget() or 0),
  int(limit('max_steps') or 0)}
