-- Puts messages into mailboxes, and also publishes them in full, which saves the receiver a round trip. An entry's
-- arguments are the mailbox's owner and the ticket. A message whose owner has left is dropped. There is no budget,
-- since an environment has at most one step under way. Also frees the caller's own messages up to `serial`.

local Mail = require('envs.mail')
local Payloads = require('payload.payloads')

local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
if ARGV[REST + 1] == Payloads.ASKING then return {'room', 0} end
Mail.free_and_read(args.reader, args.serial, 'consumed')
local last = math.max(now(), recall('serial'))
for i = REST, #ARGV, 5 do
  local payload, owner = Payloads.adopt(ARGV[i + 1], ARGV[i]), ARGV[i + 3]
  count('produced', 1)
  if owner == 'pool' and (state.pool or '') ~= '' or Mail.is_open(owner) then
    last = last + 1
    local message = table.concat({int(last), ARGV[i], payload, ARGV[i + 4], ARGV[i + 2]}, ' ')
    call('RPUSH', Mail.mailbox(owner), message)
    call('SPUBLISH', Mail.mailbox(owner), message)
    count('items', 1)
    count('bytes', tonumber(ARGV[i]))
  else
    Payloads.free(payload)
    count('dropped_discarded', 1)
  end
end
remember('serial', last)
return {'ok', (#ARGV - REST + 1) / 5}
