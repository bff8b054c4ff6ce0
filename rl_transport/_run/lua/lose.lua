-- Notes that the processes of a `role` with the indices in rest() have failed for good, with this `cause`. The role has
-- `total` processes. Without a cause, it takes that back, since they are being started again. A repeat changes nothing.

local Launches = require('run.launches')

local lost, cause = string.match(call('HGET', Launches.ROLES, args.role) or '0 0 ', '^(%d+) %d+ (.*)$')
for _, index in ipairs(rest()) do
  local process = args.role .. ' ' .. index
  if args.cause == '' then
    lost = lost - call('HDEL', Launches.LOST, process)
  else
    lost, cause = lost + call('HSET', Launches.LOST, process, args.total), args.cause
  end
end
if tonumber(lost) > 0 then
  call('HSET', Launches.ROLES, args.role, int(lost) .. ' ' .. args.total .. ' ' .. cause)
  call('HINCRBY', Launches.LAUNCH, 'losses', 1)
else
  call('HDEL', Launches.ROLES, args.role)
end
return {'ok'}
