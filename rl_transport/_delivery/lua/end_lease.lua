-- First rejects the items in rest(), each of which is followed by its outcome. Then ends the lease as `action` says:
-- "ack"; "release"; "abandon", which is a release by a reader that has been cut short; or "undo", which is a release
-- that does not count as an attempt. A table also has "trim", which is an "ack" without the rows that were not written.
-- Three actions leave the lease in place. "keep" only rejects. "renew" restarts its time. "unseen" notes that a rank's
-- share never reached its caller, so that the items lose no attempt if the rank leaves before it reads again.
-- `refused` is an item that could not be rejected. "lost" means that the caller no longer holds the lease.

local Jobs = require('run.jobs')
local Leases = require('delivery.leases')

local pages = Leases.pages_held(args.number, args.holder)
if #pages == 0 then return {'lost'} end
if args.action == 'renew' then
  Leases.restart_clock(args.group, args.number)
  return {'ok'}
end
if args.action == 'unseen' then
  call('HSET', PREFIX .. 'seat:' .. ME, 'unseen ' .. args.holder, args.number)
  return {'ok'}
end
return Jobs.reply_with_job('end_lease', Leases.end_lease_step,
  {pages = pages, holder = args.holder, action = args.action, group = args.group})
