-- Reads the records of the first page of the numbers in rest(). "changed" means that one of them is no longer stored,
-- or that there has been a restart. Reads only.

local Current = require('episodes.current')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')

if args.round ~= Current.round then return {'changed'} end
if args.agents ~= '' then Current.needed = split(args.agents) end
local parts, most = {}, math.ceil(Payloads.records_in_a_page() / #Current.needed)
for _, listed in ipairs(call('HMGET', Parts.INDEX, unpack(rest(math.min(most, #ARGV - REST + 1))))) do
  local set = Parts.whole(Parts.parts_of(listed))
  if not set then return {'changed'} end
  for _, part in ipairs(set) do parts[#parts + 1] = part end
end
return {'ok', Parts.records_of(parts)}
