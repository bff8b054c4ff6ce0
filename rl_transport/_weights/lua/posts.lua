-- For the first rank: the next few messages of this stage, from rank `first` on. None if the meeting is over.

local Ranks = require('weights.ranks')

local posts = {}
for rank = args.first, Ranks.is_leading(args.ticket) and args.first + 15 or -1 do
  local post = call('HGET', Ranks.POSTS, rank)
  if not post then break end
  posts[#posts + 1] = post
end
return {'ok', posts}
