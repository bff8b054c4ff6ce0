-- Reads the run's members and the names of its objects.
-- ok <now> <objects> <members, each as id and fields>

local members = {}
for _, ids in ipairs({call('ZRANGE', ALIVE, 0, -1), call('LRANGE', PREFIX .. 'ended', 0, -1)}) do
  for _, id in ipairs(ids) do
    members[#members + 1] = {id, call('HGETALL', PREFIX .. 'member:' .. id)}
  end
end
return {'ok', int(now()), call('SMEMBERS', PREFIX .. 'objects'), members}
