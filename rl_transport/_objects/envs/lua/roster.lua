-- Reads one page of the "environments", each with its entry, or of the "servers", each with its socket. Reads only.

local Ends = require('channel.ends')
local Roster = require('envs.roster')

local page = call('HSCAN', args.of == 'servers' and Ends.SERVERS or Roster.ROSTER, args.cursor, 'COUNT', PAGE)
return {'ok', page[1], page[2]}
