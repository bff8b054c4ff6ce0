-- Ends the requests of every publisher that is open now.

local Current = require('episodes.current')
local Ending = require('delivery.ending')

Ending.finish()
Current.announce()
return {'ok'}
