-- Reads the first page of the numbers in rest(), which has `covered` of them. "changed" means that one is no longer
-- stored, or that there has been a restart. Reads only.

local Current = require('episodes.current')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')

if args.round ~= Current.round then return {'changed'} end
if args.agents ~= '' then Current.needed = split(args.agents) end
local numbers, sets = rest(math.min(math.ceil(Payloads.records_in_a_page() / #Current.needed), #ARGV - REST + 1)), {}
for i, listed in ipairs(Index.listed(numbers)) do
  sets[i] = Parts.whole(Parts.parts_of(listed))
  if not sets[i] then return {'changed'} end
end
return {'ok', #numbers, Parts.picks_by_agent(numbers, sets)}
