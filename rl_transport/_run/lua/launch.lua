-- Reads the latest launch, and the roles that have lost processes in it. With `asks`, it also says whether a launch
-- that the caller belongs to is over. `token` names the launch that it has seen under way, if any. Reads only.

local Launches = require('run.launches')

local launch, token = Launches.latest, Launches.token()
local has_ended = args.asks == 1 and (args.token ~= '' and args.token ~= token
  or launch.ended and Launches.arrival(MEMBER) <= tonumber(launch.last_seen))
return {'ok', int(now()), token, call('HGETALL', Launches.LAUNCH), call('HGETALL', Launches.ROLES),
  has_ended and 1 or 0}
