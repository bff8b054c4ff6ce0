-- One item of a queue. Without a key, the oldest.

if string.sub(key, 1, 1) == '-' then return {} end
local stored = call('XRANGE', STREAM, key == '' and '-' or key, key == '' and '+' or key, 'COUNT', 1)[1]
return stored and {id_of(stored[1]), {{'', stored[2][2]}}} or {}
