-- The usual write: a page of cells that have room, under leases that are intact, in a table where no writer waits.
-- There is no pacing or archive, and nothing is trimmed.

local Guard = require('table.guard')
local Items = require('table.items')
local Leases = require('delivery.leases')
local Payloads = require('payload.payloads')
local Rows = require('table.rows')
local Waiters = require('delivery.waiters')
local Writing = require('table.writing')

local job, entries, rows = {stage = Guard.stage_of(args.guard), size = #ARGV - REST + 1}, {}, 0
if job.size == 0 or ARGV[REST + 1] == Payloads.ASKING or state.is_full or state.has_blocked or Payloads.staging_fault()
  or state.generator or state.archived or not Guard.is_intact(args.guard) or Writing.begin_write(job, ARGV[REST + 5])
  or (job.lease and (job.lease.pages[2] or job.lease.action ~= 'ack')) then return end
for at = REST, #ARGV, 6 do
  local entry = {unpack(ARGV, at, at + 5)}
  local rows_per_cell = string.find(entry[5], ' shared ', 1, true) and limit('group_size') or 1
  entries[#entries + 1], rows = entry, rows + Writing.check_entry(job, entry) * rows_per_cell
  if rows > Items.page() or work_left <= 0 then return end
end
if Writing.obstacle(job) then return end
Writing.create_groups(job)
for _, entry in ipairs(entries) do Writing.store_entry(job, entry) end
Writing.settle(job)
if job.lease then Leases.acknowledge(Leases.brief_page_of(job.lease.pages[1]), job.lease.holder) end
Guard.renew()
local reply = Writing.end_write(job)
Rows.save(Waiters.wake_if_enough)
return table.concat(reply, ' '), args.reclaimed ~= '' and Payloads.freed_slots(args.reclaimed)
