-- Picks out the file names and chunk locations that nothing will ever need: their writer has ended, so it can commit
-- nothing more, and the ledger does not name them. A file that a host's members share is needed while any of them
-- lives. Reads only.

local Jobs = require('run.jobs')
local Ledger = require('payload.ledger')
local Presence = require('run.presence')

local same_run = call('HGET', RUN, 'epoch') == args.epoch
local orphans = {}
for _, name in ipairs(rest()) do
  local carrier, id, _, writer = Ledger.parse_location(name)
  local needed
  if carrier then
    needed = Presence.is_alive(writer) or call('HGET', Ledger.LEDGER, id) == name
  elseif string.find(name, '^%x+%-host%-') then
    needed = same_run and call('EXISTS', Presence.host_key(name)) == 1
  else
    needed = same_run and (Presence.is_alive(member_of(name)) or call('HEXISTS', Ledger.AREAS, name) == 1)
  end
  if not needed then orphans[#orphans + 1] = name end
end
-- A job of a writer that has ended may still be entering its payloads in the ledger.
local busy = #orphans > 0 and same_run and call('SRANDMEMBER', Jobs.WORKING)
return busy and {'behind', busy} or {'ok', orphans}
