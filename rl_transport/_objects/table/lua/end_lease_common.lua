-- The usual end of a lease: one page is acknowledged, no writer waits, and there is no pacing or archive.

local Gate = require('run.gate')
local Leases = require('delivery.leases')
local Rows = require('table.rows')
local Waiters = require('delivery.waiters')

if args.action ~= 'ack' or ARGV[REST] or string.sub(ARGV[3], -2) ~= ' 0' -- rejects, which may have been sent ahead
  or state.is_full or state.has_blocked or state.generator or state.archived then return end
local pages = Leases.pages_held(args.number, args.holder)
if #pages ~= 1 then return end
Gate.allow_over_maxmemory()
Leases.acknowledge(Leases.brief_page_of(pages[1]), args.holder)
Rows.save(Waiters.wake_if_enough)
return 'ok'
