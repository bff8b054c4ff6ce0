-- One rank's call in a meeting; see lib/ranks.lua. A `message` is posted if the meeting is at `stage`. A repeat changes
-- nothing.

local Ranks = require('weights.ranks')

local rank, outcome = args.rank, Ranks.attend(args)
-- A rank can only be ahead of the meeting if a failover or a restart has undone some of its calls.
if not outcome and args.stage > recall('stage') then
  outcome = 'again 0'
  Ranks.end_meeting(function() return outcome end)
end
if outcome then return {'over', outcome} end

local stage = recall('stage')
if args.stage == stage and args.message ~= '' and call('HSET', Ranks.POSTS, rank, args.message) == 1 then
  if call('HLEN', Ranks.POSTS) == args.world_size then wake('ranks') end
end
return {'at', stage, call('HLEN', Ranks.POSTS), call('HEXISTS', Ranks.POSTS, rank),
  args.stage < stage and call('GET', Ranks.VERDICT) or ''}
