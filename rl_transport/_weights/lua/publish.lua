-- Adds one version, labelled as its entry's one extra says or one above the last, and frees old ones.
-- <ok | room | audience> <taken> <label>

local size, location, record, label = unpack(rest(4))
if audience_changed(audience) then return {'audience', 0} end
if location == ASKING then return {'room', 0} end

if label == '' then label = int((last_label() or 0) + 1) end
local serial = int(math.max(now(), tonumber(call('HGET', OBJECT .. 'state', 'serial') or 0) + 1))
call('HSET', OBJECT .. 'state', 'serial', serial, 'label', label)
call('HSET', VERSIONS, serial, label .. ' ' .. size .. ' ' .. adopt(location))
call('HSET', RECORDS, serial, record)
call('ZADD', ORDER, serial, serial)
count('produced', 1)
count('items', 1)
count('bytes', tonumber(size))
prune()
wake('data')
return {'ok', 1, label}
