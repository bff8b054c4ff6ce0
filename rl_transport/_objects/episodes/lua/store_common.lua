-- The usual confirmed store: one episode of the only agent, from a known writer, which has room and a new number.

local Budget = require('delivery.budget')
local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')

local size, location, record, number, stride, origin, steps, more = unpack(ARGV, REST, REST + 7)
local current, publisher, is_own = Current.numbering(), args.worker .. ' ' .. args.agent, number == ''
if more or stride ~= '0' or args.is_first == 1 or args.counts_itself == 1 or location == Payloads.ASKING
  or (origin ~= '' and origin ~= 'c' .. current) or state.needed ~= args.agent or state.has_blocked
  or args.worker + 0 >= Current.num_workers or Ending.is_finished(args.opened) or Payloads.staging_fault()
  or not Budget.has_room(1, size + 0) then return end
if is_own then number = pad(Parts.own_number_from(args.worker, call('HGET', Parts.CURSORS, publisher) or 0)) end
if Ranges.freed_until(number + 0) or Index.listed_at(number) then return end

call('HSET', Index.SINGLES, number, Parts.add_bundle(publisher, number, stride, size, location, record, steps))
local following = is_own and int(number + Current.num_workers) or '-'
if is_own then
  call('HSET', Parts.CURSORS, publisher, following)
else
  call('ZADD', Parts.NAMED, 'GT', number, number % Current.num_workers)
end
count('produced', 1)
Demand.note_arrivals({number})
local claimed, attempt = Claiming.note_stored(number, 1, args.claims == 1)
local words = 'ok 1 0 ' .. number .. ' ' .. following .. ' ' .. current .. ' 0 0 -1'
return claimed and words .. ' ' .. claimed .. ' ' .. attempt or words,
  args.reclaimed ~= '' and Payloads.freed_slots(args.reclaimed)
