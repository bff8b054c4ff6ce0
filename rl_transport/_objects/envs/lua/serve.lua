-- Tells the pool how to reach the calling server. "finished" means that a pool has closed since the server `opened`.

local Ending = require('delivery.ending')
local Ends = require('channel.ends')

if Ending.is_finished(args.opened) then return {'finished'} end
Ends.enlist(args.file)
return {'ok'}
