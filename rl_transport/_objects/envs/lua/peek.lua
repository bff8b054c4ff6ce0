-- The oldest message that is on its way between a pool and its servers, or the one with that serial.
-- It looks at one page of the messages.

local Mail = require('envs.mail')
local Payloads = require('payload.payloads')

local owners, oldest, left = call('SSCAN', OBJECT .. 'seats', 0, 'COUNT', PAGE)[2], {}, Payloads.records_in_a_page()
table.insert(owners, 1, 'pool')
for _, owner in ipairs(owners) do
  local last = args.key == '' and 0 or left - 1
  for _, message in ipairs(left > 0 and call('LRANGE', Mail.mailbox(owner), 0, last) or {}) do
    local serial, _, _, _, start = Mail.parse_message(message)
    if serial == args.key or (args.key == '' and (not oldest[1] or serial < oldest[1])) then
      oldest = {serial, {{owner == 'pool' and 'reply' or 'request', string.sub(message, start)}}}
    end
    left = left - 1
  end
end
return {'ok', unpack(oldest)}
