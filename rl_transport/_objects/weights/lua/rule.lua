-- The first rank answers the proposals: with a `verdict`, or with an `outcome` that ends the meeting. The ranks in
-- rest() are told instead that they have come too late. A repeat changes nothing.

local Ranks = require('weights.ranks')

if not Ranks.is_leading(args.ticket) or recall('stage') ~= Ranks.PROPOSING then return {'ok'} end
if args.outcome == '' then
  call('SET', Ranks.VERDICT, args.verdict)
  Ranks.move_to(Ranks.SENDING)
  return {'ok'}
end
local late = {}
for _, rank in ipairs(rest()) do late[rank] = 'late 0' end
Ranks.end_meeting(function(rank) return late[rank] or args.outcome end)
return {'ok'}
