-- The usual fetch: up to a page of consecutive numbers, whose episodes are of the only agent, and are all there.

local Current = require('episodes.current')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')

if not args.first or args.size == 0 or args.max_steps or args.progress ~= '' or args.is_last == 0
  or args.round ~= Current.round or (args.agents ~= '' and args.agents ~= state.needed) then return end
local ahead = args.first + args.size
local numbers, parts, lengths, found = Parts.sole_parts_between(args.first, ahead - 1)
if found ~= args.size or #numbers > Payloads.records_in_a_page()
  or (ahead <= args.last and select(4, Parts.sole_parts_between(ahead, args.last)) ~= args.last - ahead + 1) then
  return
end
return {'ok', Current.round, false, args.looks == 0 and {Parts.picks_of(numbers, parts, lengths)}, false}
