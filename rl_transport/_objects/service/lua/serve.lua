-- Lists the caller as a server, and takes note of its counters. rest() has the name and the total of each, so a repeat
-- adds nothing. "crowded" means that the service has as many servers as it can.

local Ends = require('channel.ends')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

if call('HLEN', Ends.SERVERS) >= PAGE and call('HEXISTS', Ends.SERVERS, ME) == 0 then return {'crowded'} end
if Ends.enlist(args.file) then Writers.note_writer() end
local seat = PREFIX .. 'seat:' .. ME
Ends.count_totals(function(name, more)
  if name == 'failed' then count('consumed', more) end
  if name ~= 'batches' and name ~= 'reader_wait_us' then count('produced', more) end
end)
call('HSET', seat, 'unanswered', args.unanswered)
if args.is_idle == 1 then Seats.note_wait('calls') else call('HDEL', seat, 'wait') end
return {'ok'}
