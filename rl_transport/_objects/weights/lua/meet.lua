-- One rank's call in a meeting; see lib/ranks.lua. The first call of an `attempt` is its arrival. A `message` is posted
-- if the meeting is at `stage`. The stage -1 asks which ranks are awaited, and -2 gives up, with the message as the
-- outcome for the others. A repeat changes nothing.

local Ranks = require('weights.ranks')

local rank = args.rank
local holder = Ranks.take_place(rank, args.world_size, args.token, args.has_met == 1)
if not holder then
  return {'over', call('HGET', Ranks.LAST_WORDS, args.token .. ' ' .. args.attempt) or state.dismissal or 'displaced 0'}
end
if args.attempt < holder.attempt then return {'over', 'again 0'} end

local function reason_not_to_arrive()
  if args.call <= recall('failed_call') then return state.failure end
  for _, other in ipairs(call('EXISTS', Ranks.ABSENT) == 1 and call('HRANDFIELD', Ranks.ABSENT, 8) or {}) do
    if Ranks.was_with(holder, Ranks.load(other)) then return call('HGET', Ranks.ABSENT, other) end
  end
end

local is_new = args.attempt > holder.attempt
if is_new or call('HEXISTS', Ranks.INSIDE, rank) == 1 then
  holder.attempt, holder.active = args.attempt, int(now())
  Ranks.save(rank, holder)
end
if is_new then
  if call('HEXISTS', Ranks.INSIDE, rank) == 1 then Ranks.end_meeting(function() return 'again 0' end) end
  local reason = reason_not_to_arrive()
  if reason then
    call('HSET', Ranks.OUTCOMES, rank, reason)
  else
    call('HDEL', Ranks.OUTCOMES, rank)
    call('HSET', Ranks.INSIDE, rank, args.call)
    if call('HLEN', Ranks.INSIDE) == args.world_size then Ranks.move_to(Ranks.PROPOSING) end
  end
end
if args.stage == -2 and call('HEXISTS', Ranks.INSIDE, rank) == 1 then
  -- After a timeout the same call may be tried again, so ranks that come later wait for that.
  if string.find(args.message, '^error') then
    remember('failed_call', args.call)
    remember('failure', args.message)
  end
  Ranks.end_meeting(function(_, number) return number <= args.call and args.message or 'again 0' end)
end
-- A rank can only be ahead of the meeting if a failover or a restart has undone some of its steps.
if args.stage > recall('stage') and call('HEXISTS', Ranks.INSIDE, rank) == 1 then
  Ranks.end_meeting(function() return 'again 0' end)
end
local outcome = call('HGET', Ranks.OUTCOMES, rank)
if outcome then return {'over', outcome} end

local stage = recall('stage')
if args.stage == -1 then
  local there, missing = {}, {}
  local listed = call('HKEYS', stage == Ranks.ARRIVING and Ranks.INSIDE or Ranks.POSTS)
  for _, other in ipairs(listed) do there[other] = true end
  for other = 0, args.world_size - 1 do missing[#missing + 1] = not there[int(other)] and other or nil end
  return {'missing', missing}
end
if args.stage == stage and args.message ~= '' and call('HSET', Ranks.POSTS, rank, args.message) == 1 then
  if call('HLEN', Ranks.POSTS) == args.world_size then wake('ranks') end
end
return {'at', stage, call('HLEN', Ranks.POSTS), call('HEXISTS', Ranks.POSTS, rank),
  args.stage < stage and call('GET', Ranks.VERDICT) or ''}
