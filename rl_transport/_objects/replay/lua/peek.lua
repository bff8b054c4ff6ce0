-- One item of a replay buffer. Without a key, the oldest.

local Items = require('replay.items')

args.key = args.key ~= '' and args.key or call('ZRANGE', Items.AGES, 0, 0)[1]
local record = args.key and call('HGET', Items.RECORDS, args.key)
return record and {'ok', args.key, {{'', record}}} or {'ok'}
