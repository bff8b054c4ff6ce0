-- Reads one page of the roster: each environment, and its entry. Reads only.

local Mail = require('envs.mail')

local page = call('HSCAN', Mail.ROSTER, args.cursor, 'COUNT', PAGE)
return {'ok', page[1], page[2]}
