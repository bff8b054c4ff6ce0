-- Takes no more steps, and ends every open episode as truncated.

local Ending = require('delivery.ending')
local Log = require('trajectories.log')

if not Ending.is_finished() then Log.note_ending(0) end
Ending.finish()
return {'ok'}
