-- Records that a payload has been copied from `old` to `new`, or, with no `new`, that it is lost.
-- moved | unwanted (it was freed or moved meanwhile; the caller deletes its copy)

local _, id = parse_location(old)
call('SREM', PREFIX .. 'member:' .. ME .. ':moves', old .. ' ' .. ARGV[1])
wake('data')
if call('HGET', LEDGER, id) ~= old then return {'unwanted'} end
if new == '' then call('HSET', LEDGER, id, 'lost') else occupy({new}) end
vacate({old})
return {'moved'}
