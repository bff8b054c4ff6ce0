-- Stores all its cells or none, and acknowledges the lease that they complete. An entry's arguments are: its column;
-- its cells; and, for the first entry only, "version lease holder". The cells are "first rows kind words;" for each run
-- of consecutive rows, with words as in cells.lua and "@" for their source. The kind is whole, partial, shared, or none
-- for a cell that only makes its group. "lost" means that the caller no longer holds that lease, or one in `guard`.
-- With "new" as the lease, it stores only the groups that have never existed, and lists those as `added`. "mixed" then
-- means that allocate numbers this table's rows. A holder is followed by the action that ends its lease.

local Guard = require('table.guard')
local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local Writing = require('table.writing')

-- This reads the call's arguments, which a job no longer has if its guard takes several scripts.
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
return Jobs.reply_with_job('write', Writing.write_step,
  {token = args.token, guard = args.guard, renews = true, stage = Guard.stage_of(args.guard)})
