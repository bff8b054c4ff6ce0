-- Lists one page of the object's payloads that lie in shared memory, and whose writer has ended. Reads only.

local Ledger = require('payload.ledger')
local Presence = require('run.presence')

local page, locations = call('SSCAN', OBJECT .. 'payloads', args.cursor, 'COUNT', PAGE), {}
for _, location in ipairs(in_pieces('HMGET', Ledger.LEDGER, page[2])) do
  local carrier, _, _, writer = Ledger.parse_location(location or '')
  if carrier == 'shm' and not Presence.is_alive(writer) then locations[#locations + 1] = location end
end
return {'ok', page[1], locations}
