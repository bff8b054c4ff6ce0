-- Reads a few of the items that come after an item. Reads only.

local Items = require('queue.items')
local Stream = require('queue.stream')

return {'ok', Stream.picks_of((Stream.following(tonumber(args.id), math.min(args.most, Items.page()))))}
