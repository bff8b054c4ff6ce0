-- For the first rank: the next few messages, from rank `first` on. None unless its meeting is at `stage`.

local Ranks = require('weights.ranks')

local posts = {}
if not Ranks.is_leading(args.ticket) or recall('stage') ~= args.stage then return {'ok', posts} end
for rank = args.first, args.first + 15 do
  local post = call('HGET', Ranks.POSTS, rank)
  if not post then break end
  posts[#posts + 1] = post
end
return {'ok', posts}
