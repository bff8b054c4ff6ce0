-- The usual store, by the only agent and a known writer, of one bundle that has room and new numbers. That is one
-- episode, or a range of those that the writer has counted.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')

local sizes, location, record, number, stride, origin, steps, more = unpack(ARGV, REST, REST + 7)
local current, publisher, workers = Current.numbering(), args.worker .. ' ' .. args.agent, Current.num_workers
local is_counted = origin == 'n' .. current
if more or not sizes or args.is_first == 1 or location == Payloads.ASKING
  or not (is_counted or origin == '' or origin == 'c' .. current) or state.needed ~= args.agent or state.has_blocked
  or args.worker + 0 >= workers or Ending.is_finished(args.opened) or Payloads.staging_fault() then return end
local items, bytes = Bundles.measure(sizes)
local own = (is_counted or number == '')
  and Parts.own_number_from(args.worker, call('HGET', Parts.CURSORS, publisher) or 0)
if not Budget.has_room(items, bytes) or (is_counted and number + 0 ~= own) then return end
local first = own or number + 0
local last = first + (items - 1) * workers
-- A writer that counts goes on with its following number, so that must be new too.
if Ranges.has_freed(first, is_counted and last + workers or last, workers)
  or (is_counted and Index.listed_at(pad(last + workers))) then return end
number = own and pad(last) or number

if items == 1 then
  if Index.listed_at(number) then return end
  call('HSET', Index.SINGLES, number, Parts.add_bundle(publisher, number, stride, sizes, location, record, steps))
  Demand.note_arrivals({number})
elseif is_counted and Index.makes_a_range(stride + 0, items) and Index.has_place_for(first, last, workers) then
  Index.add_range(first, last, workers, Parts.add_bundle(publisher, pad(first), stride, sizes, location, record, steps))
  Demand.note_arrivals_between(first, last, workers)
else
  return
end
local following = own and int(last + workers) or '-'
if own then
  call('HSET', Parts.CURSORS, publisher, following)
else
  call('ZADD', Parts.NAMED, 'GT', number, number % workers)
end
count('produced', items)
local claimed, attempt = Claiming.note_stored(number, items, args.claims == 1)
local words = 'ok 1 0 ' .. number .. ' ' .. following .. ' ' .. current .. ' 0 0 -1'
return claimed and words .. ' ' .. claimed .. ' ' .. attempt or words,
  args.reclaimed ~= '' and Payloads.freed_slots(args.reclaimed)
