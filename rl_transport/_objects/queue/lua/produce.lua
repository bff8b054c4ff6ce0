-- Sets how many `producer()` blocks the calling seat is inside. With `failure`, the one that it has left has failed.

local Ending = require('delivery.ending')
local Writers = require('delivery.writers')

if Ending.is_finished() and args.inside > tonumber(call('HGET', Writers.WRITERS, ME) or 0) then return {'finished'} end
note_time()
Writers.set_producers(ME, args.inside, args.failure ~= '' and args.failure, int(now()))
return {'ok'}
