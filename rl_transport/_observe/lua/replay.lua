-- One item of a replay buffer. Without a key, the oldest.

key = key ~= '' and key or call('ZRANGE', AGES, 0, 0)[1]
local record = key and call('HGET', RECORDS, key)
return record and {key, {{'', record}}} or {}
