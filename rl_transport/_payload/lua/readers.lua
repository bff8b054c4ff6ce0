-- Lists the object's known readers. With `reads`, first makes the caller one of them (1) or not (0).
-- ok <audience version> <seats>

if reads and call(reads == 1 and 'SADD' or 'SREM', OBJECT .. 'readers', ME) == 1 then
  call('HINCRBY', OBJECT .. 'state', 'audience', 1)
end
return {'ok', audience_version(), reads and {} or call('SMEMBERS', OBJECT .. 'readers')}
