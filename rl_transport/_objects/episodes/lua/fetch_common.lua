-- The usual fetch: up to a page of consecutive numbers, whose episodes are of the only agent, and are all there.

local Current = require('episodes.current')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')

local function parts_if_stored(first, last)
  local found = Index.between(first, last)
  return found.total == last - first + 1 and Parts.sole_parts(found), found
end

if not args.first or args.max_steps or args.progress ~= '' or args.is_last == 0 or args.round ~= Current.round
  or #Current.needed ~= 1 or (args.agents ~= '' and args.agents ~= state.needed) then return end
local ahead = args.first + args.size
local parts, found = parts_if_stored(args.first, ahead - 1)
if not parts or #parts > Payloads.records_in_a_page() or not parts_if_stored(ahead, args.last) then return end
return {'ok', Current.round, false, args.looks == 0 and {Parts.picks_of(found.numbers, parts, found.lengths)}, false}
