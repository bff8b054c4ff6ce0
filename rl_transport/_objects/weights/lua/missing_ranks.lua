-- The ranks that have not arrived or, after that, not posted their message. None if the caller's meeting is over.
-- Reads only.

local Ranks = require('weights.ranks')

local present, missing = {}, {}
if call('HEXISTS', Ranks.INSIDE, args.rank) == 0 then return {'ok', missing} end
local listed = call('HKEYS', recall('stage') == Ranks.ARRIVING and Ranks.INSIDE or Ranks.POSTS)
for _, rank in ipairs(listed) do present[rank] = true end
for rank = 0, args.world_size - 1 do
  if not present[int(rank)] then missing[#missing + 1] = rank end
end
return {'ok', missing}
