-- The ranks of a trainer, and the meeting in which they publish one version.
--
-- A meeting has three stages. The ranks arrive. Then each posts a proposal, and the first rank answers with a verdict.
-- Then each posts its share, and the first rank publishes the version. Nothing is posted before all have arrived, so a
-- rank that died earlier adds nothing, even if the server does not know of its death yet. The meeting ends with an
-- outcome for each rank that was in it: a word, a number and perhaps a text, which refusals.py explains.

local Launches = require('run.launches')
local M = ...

local function were_together(rank, other) return Launches.were_together(rank, other) end

M.ARRIVING, M.PROPOSING, M.SENDING = 0, 1, 2
M.RANKS = OBJECT .. 'ranks' -- rank -> who has that place, as JSON
M.ABSENT = OBJECT .. 'absent_ranks' -- rank -> the outcome that tells how its seat has ended
M.DEATHS = OBJECT .. 'rank_deaths' -- rank -> the last handle for it that died or failed without having the place
M.SUCCESSES = OBJECT .. 'last_words' -- "token attempt" -> its outcome, for ranks that published and were then dismissed
M.INSIDE = OBJECT .. 'meeting' -- rank -> the number of its call, for those in the meeting
M.POSTS = OBJECT .. 'posts' -- rank -> its message of this stage
M.OUTCOMES = OBJECT .. 'outcomes' -- rank -> how its latest attempt has ended
M.VERDICT = OBJECT .. 'verdict'

function M.load(rank)
  local stored = call('HGET', M.RANKS, rank)
  return stored and cjson.decode(stored)
end

function M.save(rank, holder) call('HSET', M.RANKS, rank, cjson.encode(holder)) end

local function new_holder(id, seat)
  local holder = Launches.trace(id, seat)
  holder.token, holder.attempt, holder.world_size = seat.token, 0, seat.world_size
  return holder
end

function M.move_to(stage)
  remember('stage', stage)
  call('UNLINK', M.POSTS)
  wake('ranks')
end

-- `outcome_for` gets a rank and the number of its call.
function M.end_meeting(outcome_for)
  for rank, number in pairs(hash(M.INSIDE)) do call('HSET', M.OUTCOMES, rank, outcome_for(rank, tonumber(number))) end
  call('UNLINK', M.INSIDE, M.VERDICT)
  M.move_to(M.ARRIVING)
end

-- Whether this is the first rank's ticket for the meeting that is under way.
function M.is_leading(ticket)
  local first = M.load(0)
  return first and first.token .. ' ' .. first.attempt == ticket and call('HEXISTS', M.INSIDE, 0) == 1
end

-- Takes their places from the ranks for which `goes` is true. They learn of it as `outcome`, or at their next call.
local function dismiss(goes, outcome)
  M.end_meeting(function() return 'again 0' end)
  call('UNLINK', M.SUCCESSES)
  for rank, stored in pairs(hash(M.RANKS)) do
    local holder = cjson.decode(stored)
    if goes(rank, holder) then
      local last, seat = call('HGET', M.OUTCOMES, rank) or '', PREFIX .. 'seat:' .. holder.seat
      local ticket = holder.token .. ' ' .. holder.attempt
      if string.find(last, '^published') then call('HSET', M.SUCCESSES, ticket, last) end
      if call('EXISTS', seat) == 1 then call('HSET', seat, 'is_dismissed', 1) end
      for _, key in ipairs({M.RANKS, M.ABSENT, M.OUTCOMES}) do call('HDEL', key, rank) end
    end
  end
  remember('dismissal', outcome)
  remember('failed_call', 0)
end

function M.undo_launch(last_seen)
  if not state.world_size then return end
  remember('last_launch_until', math.max(recall('last_launch_until'), last_seen))
  dismiss(function(_, holder) return tonumber(holder.opened) <= tonumber(last_seen) end, 'displaced 0')
end

-- The caller as the holder of its place, or nil if a later launch has taken over.
local function take_place(rank, world_size, token, has_met)
  local earlier = M.load(rank)
  if earlier and earlier.token == token then return earlier end
  local holder = new_holder(ME, hash(PREFIX .. 'seat:' .. ME))
  local opened = tonumber(holder.opened)
  local has_successor = earlier and call('HEXISTS', M.ABSENT, rank) == 0 and opened < tonumber(earlier.opened)
  if has_met or has_successor or opened <= recall('last_launch_until') then return end
  -- A handle that died before its first call has ended a launch too, if this one came after it.
  local death = cjson.decode(call('HGET', M.DEATHS, rank) or 'false')
  call('HDEL', M.DEATHS, rank)
  if death and death.world_size == int(world_size) and not were_together(holder, death)
    and tonumber(death.active) > tonumber(earlier and earlier.active or 0) then earlier = death end
  if earlier and tonumber(earlier.active) < opened then remember('last_launch_until', earlier.active) end
  if world_size ~= recall('world_size') then
    dismiss(function() return true end, earlier and 'displaced 0' or 'resized ' .. world_size)
    remember('world_size', world_size)
  elseif earlier then
    dismiss(function(other, its) return tonumber(other) == rank or were_together(its, earlier) end, 'displaced 0')
  end
  return holder
end

local function reason_not_to_arrive(holder, call_number)
  if call_number <= recall('failed_call') then return state.failure end
  for _, other in ipairs(call('EXISTS', M.ABSENT) == 1 and call('HRANDFIELD', M.ABSENT, 8) or {}) do
    if were_together(holder, M.load(other)) then return call('HGET', M.ABSENT, other) end
  end
end

-- Notes a call of a rank. The first of an `attempt` is its arrival. Returns the attempt's outcome, or nothing while the
-- rank is in the meeting.
function M.attend(caller)
  local rank, attempt = caller.rank, caller.attempt
  local holder = take_place(rank, caller.world_size, caller.token, caller.has_met == 1)
  if not holder then
    return call('HGET', M.SUCCESSES, caller.token .. ' ' .. attempt) or state.dismissal or 'displaced 0'
  end
  if attempt < holder.attempt then return 'again 0' end

  local is_new, is_inside = attempt > holder.attempt, call('HEXISTS', M.INSIDE, rank) == 1
  if is_new or is_inside then
    holder.attempt, holder.active = attempt, int(now())
    M.save(rank, holder)
  end
  if is_new then
    if is_inside then M.end_meeting(function() return 'again 0' end) end
    local reason = reason_not_to_arrive(holder, caller.call)
    if reason then
      call('HSET', M.OUTCOMES, rank, reason)
    else
      call('HDEL', M.OUTCOMES, rank)
      call('HSET', M.INSIDE, rank, caller.call)
      if call('HLEN', M.INSIDE) == caller.world_size then M.move_to(M.PROPOSING) end
    end
  end
  return call('HGET', M.OUTCOMES, rank)
end

local function has_other_handle(id, seat)
  for _, other in ipairs(call('SRANDMEMBER', OBJECT .. 'seats', PAGE / 4)) do
    local its = call('HMGET', PREFIX .. 'seat:' .. other, 'rank', 'state')
    if other ~= id and its[1] == seat.rank and its[2] == 'open' then return true end
  end
end

-- Whether the others will miss a handle that has not published yet. It may also have been only a reader.
local function is_missed(id, seat)
  if seat.version or seat.wait or (state.world_size or seat.world_size) ~= seat.world_size then return false end
  if seat.state == 'closed' and call('EXISTS', M.INSIDE) == 0 then return false end
  spend(PAGE / 4)
  return not has_other_handle(id, seat)
end

-- A rank's seat has ended. Its peers cannot publish any more, unless it comes back.
function M.on_left(id, seat)
  local rank, holder = seat.rank, M.load(seat.rank)
  if not holder or holder.seat ~= id then
    if seat.is_dismissed or tonumber(seat.opened) <= recall('last_launch_until') then return end
    local gone = new_holder(id, seat)
    if seat.state ~= 'closed' then call('HSET', M.DEATHS, rank, cjson.encode(gone)) end
    if holder or not is_missed(id, seat) then return end
    remember('world_size', seat.world_size)
    holder = gone
    M.save(rank, holder)
  end
  local outcome = seat.state .. ' ' .. rank .. ' ' .. (string.match(seat.error or '', '([^\n]*)%s*$') or '')
  call('HSET', M.ABSENT, rank, outcome)
  spend(call('HLEN', M.INSIDE))
  M.end_meeting(function(other) return were_together(M.load(other), holder) and outcome or 'again 0' end)
end

-- A rank that was wrongly taken for dead is back.
function M.on_open(seat)
  local holder = M.load(seat.rank)
  if holder and holder.token == seat.token then
    holder.seat = ME
    M.save(seat.rank, holder)
    call('HDEL', M.ABSENT, seat.rank)
  end
end
