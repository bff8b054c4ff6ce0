-- The usual store, by the only agent and a known writer, of one bundle that has room and new numbers.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Payloads = require('payload.payloads')
local Storing = require('episodes.storing')

local sizes, location, record, number, stride, origin, steps, more = unpack(ARGV, REST, REST + 7)
if more or args.is_first == 1 or location == Payloads.ASKING or not Storing.is_sole_agent or Storing.is_finished
  or Storing.is_outdated(origin) or args.worker + 0 >= Current.num_workers or Payloads.staging_fault() then return end
local bundle = Storing.bundle_of(sizes, number, stride, origin)
if not (bundle and bundle.is_new and Budget.has_room(bundle.items, bundle.bytes)) then return end

Storing.list(bundle, Storing.keep(bundle, location, record, steps))
Storing.note_taken(bundle)
return table.concat(Storing.conclude('ok'), ' '), args.reclaimed ~= '' and Payloads.freed_slots(args.reclaimed)
