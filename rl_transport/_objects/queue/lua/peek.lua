-- One item of a queue. Without a key, the oldest.

local Stream = require('queue.stream')
local Upgrading = require('queue.upgrading')

local id = args.key == '' and Stream.following(0, 1)[1] or args.key ~= '' and Stream.stored_among({args.key})[1]
local record, position
if id then record, position = unpack(Stream.picks_of({id})) else id, record = Upgrading.peek(args.key) end
return record and {'ok', id, {{'', record, position}}} or {'ok'}
