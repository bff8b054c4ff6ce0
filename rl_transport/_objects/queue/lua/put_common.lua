-- The usual put: one bundle that has room, from a known writer, in a queue without pacing where no writer waits.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Ending = require('delivery.ending')
local Payloads = require('payload.payloads')
local Putting = require('queue.putting')
local Waiters = require('delivery.waiters')

local sizes, location, record, version, reservation, more = unpack(ARGV, REST, REST + 5)
if more or args.is_first == 1 or reservation ~= '' or location == Payloads.ASKING or state['=max_lag']
  or state.gone_back_to or state.is_full or state.has_blocked or Ending.is_finished() or Payloads.staging_fault()
  or not Budget.has_room(Bundles.measure(sizes)) then return end
Putting.store(sizes, location, record, version, Waiters.wake_if_enough)
return 'ok 1', args.reclaimed ~= '' and Payloads.freed_slots(args.reclaimed)
