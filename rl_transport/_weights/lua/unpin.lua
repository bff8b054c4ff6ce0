-- Ends a read. Notes the label that the caller now `has`, or drops the version that it found
-- unreadable, counted as `outcome`. A repeat changes nothing.

call('ZREM', PINS, ME .. ' ' .. read)
if has ~= '' then call('HSET', PREFIX .. 'seat:' .. ME, 'version', has) end
if outcome ~= '' and call('HEXISTS', VERSIONS, serial) == 1 then remove_version(serial, outcome) end
prune()
return {'ok'}
