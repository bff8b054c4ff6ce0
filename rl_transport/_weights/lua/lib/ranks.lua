-- The ranks of a trainer, and the meeting in which they publish one version.
--
-- A meeting has three stages. The ranks arrive. Then each posts a proposal, and the first rank answers with a verdict.
-- Then each posts its share, and the first rank publishes the version. Nothing is posted before all have arrived, so a
-- rank that died earlier adds nothing, even if the server does not know of its death yet. The meeting ends with an
-- outcome for each rank that was in it: a word, a number and perhaps a text, which meeting.py explains.

local M = ...

M.ARRIVING, M.PROPOSING, M.SENDING = 0, 1, 2
M.RANKS = OBJECT .. 'ranks' -- rank -> who has that place, as JSON
M.ABSENT = OBJECT .. 'absent_ranks' -- rank -> the outcome that tells how its seat has ended
M.INSIDE = OBJECT .. 'meeting' -- rank -> the number of its call, for those in the meeting
M.POSTS = OBJECT .. 'posts' -- rank -> its message of this stage
M.OUTCOMES = OBJECT .. 'outcomes' -- rank -> how its latest attempt has ended
M.VERDICT = OBJECT .. 'verdict'

function M.load(rank)
  local stored = call('HGET', M.RANKS, rank)
  return stored and cjson.decode(stored)
end

function M.save(rank, holder) call('HSET', M.RANKS, rank, cjson.encode(holder)) end

function M.new_holder(id, seat)
  local member = call('HMGET', PREFIX .. 'member:' .. member_of(id), 'host', 'pid', 'born', 'seen')
  return {token = seat.token, seat = id, opened = seat.opened, process = (member[1] or '') .. ' ' .. (member[2] or ''),
    born = member[3] or seat.opened, active = member[4] or seat.opened, attempt = 0}
end

-- Whether a rank is of the same launch as one that is gone: its handle, or its process, was there before the other's
-- last call.
function M.was_with(holder, gone)
  local since = holder.process ~= gone.process and holder.born or holder.opened
  return tonumber(since) <= tonumber(gone.active)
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
  for rank, stored in pairs(hash(M.RANKS)) do
    if goes(rank, cjson.decode(stored)) then
      for _, key in ipairs({M.RANKS, M.ABSENT, M.OUTCOMES}) do call('HDEL', key, rank) end
    end
  end
  remember('dismissal', outcome)
  remember('failed_call', 0)
end

-- The caller as the holder of its place, or nil if a later launch has taken over.
function M.take_place(rank, world_size, token, has_met)
  local earlier = M.load(rank)
  if earlier and earlier.token == token then return earlier end
  local holder = M.new_holder(ME, hash(PREFIX .. 'seat:' .. ME))
  local opened = tonumber(holder.opened)
  local has_successor = earlier and call('HEXISTS', M.ABSENT, rank) == 0 and opened < tonumber(earlier.opened)
  if has_met or has_successor or opened <= recall('last_launch_until') then return end
  if earlier and tonumber(earlier.active) < opened then remember('last_launch_until', earlier.active) end
  if world_size ~= recall('world_size') then
    dismiss(function() return true end, earlier and 'displaced 0' or 'resized ' .. world_size)
    remember('world_size', world_size)
  elseif earlier then
    dismiss(function(other, its) return tonumber(other) == rank or M.was_with(its, earlier) end, 'displaced 0')
  end
  return holder
end

-- A rank's seat has ended. Its peers cannot publish any more, unless it comes back.
function M.on_left(id, seat)
  local rank, holder = seat.rank, M.load(seat.rank)
  if not holder then
    -- One that has not published yet is missed too, unless it may have been only a reader, or nobody needed it.
    local is_awaited = call('EXISTS', M.INSIDE) == 1
    if seat.version or seat.wait or not is_awaited and seat.state == 'closed' then return end
    if call('EXISTS', M.RANKS) == 0 then remember('world_size', seat.world_size) end
    if seat.world_size ~= state.world_size then return end
    holder = M.new_holder(id, seat)
    holder.active = seat.state ~= 'dead' and seat.ended or holder.active
    M.save(rank, holder)
  end
  if holder.seat ~= id then return end
  local outcome = seat.state .. ' ' .. rank .. ' ' .. (string.match(seat.error or '', '([^\n]*)%s*$') or '')
  call('HSET', M.ABSENT, rank, outcome)
  spend(call('HLEN', M.INSIDE))
  M.end_meeting(function(other) return M.was_with(M.load(other), holder) and outcome or 'again 0' end)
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
