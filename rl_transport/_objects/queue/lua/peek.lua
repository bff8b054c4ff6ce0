-- One item of a queue. Without a key, the oldest.

local Stream = require('queue.stream')

local id = args.key == '' and Stream.following(0, 1)[1] or Stream.stored_among({args.key})[1]
local record = id and Stream.records_of({id})[1]
return record and {'ok', id, {{'', record}}} or {'ok'}
