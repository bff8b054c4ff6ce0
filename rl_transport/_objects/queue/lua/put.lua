-- Appends items in order, for as long as the limits let them in. Each bundle's arguments are its version and its
-- reservation. An item with a reservation is let in past the limits, since the trainer may be waiting for that very
-- one. If many items must be pushed out, the call ends early with "ok", and the writer sends the other entries again.

local Ending = require('delivery.ending')
local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local Putting = require('queue.putting')

if Ending.is_finished() then return {'finished', 0} end
local fault = Payloads.staging_fault()
if fault then return {fault, 0} end
return Jobs.reply_with_job('put', Putting.put_step, {token = args.token, is_first = args.is_first == 1})
