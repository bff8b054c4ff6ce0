-- Begins a launch, unless the caller belongs to the one under way: it owns it, or has its `token`. Either way the
-- caller becomes one of its trainers. Each object gets a job that undoes what the earlier launch has left in it. "more"
-- asks for another call. A repeat changes nothing.
-- "owned" means that another process owns the launch. The caller passes `now` of its first try as `since`, and a
-- heartbeat after that proves that the owner lives.

local Jobs = require('run.jobs')
local Launches = require('run.launches')
local Members = require('run.members')
local Presence = require('run.presence')
local Seats = require('run.seats')

local launch, UNTOLD = Launches.latest, PREFIX .. 'launch:untold'

local function tell_some_objects()
  local job = {name = 'undo_launch', began = launch.earlier_began, last_seen = launch.earlier_last_seen}
  for _, scope in ipairs(call('SPOP', UNTOLD, PAGE / 4)) do Jobs.leave_job(scope, job) end
  return call('EXISTS', UNTOLD) == 1
end

-- A trainer of the earlier launch may still run, and must not publish or finish anything in this one.
local function fence_some_trainers()
  for _, member in ipairs(call('SRANDMEMBER', Launches.TRAINERS, PAGE / 16)) do
    if member ~= ME and not (member == launch.owner and launch.process == args.process) then
      Members.end_member(member, 'dead', '', now())
    end
    call('SREM', Launches.TRAINERS, member)
  end
  return call('EXISTS', Launches.TRAINERS) == 1
end

if tell_some_objects() then return {'more'} end
local is_under_way = launch.began and not launch.ended
if not (is_under_way and (launch.owner == ME or args.token == Launches.token())) then
  if is_under_way and launch.process ~= args.process then
    local seen = tonumber(call('HGET', PREFIX .. 'member:' .. launch.owner, 'seen'))
    local is_paused_here = Presence.is_silent(launch.owner) and Presence.host_of(launch.owner) == Presence.host_of(ME)
    return {'owned', int(now()), (is_paused_here or seen > (args.since or math.huge)) and 1 or 0}
  end
  if fence_some_trainers() then return {'more'} end
  local process = call('HMGET', PREFIX .. 'member:' .. ME, 'pid', 'host', 'role', 'arrived')
  call('HDEL', Launches.LAUNCH, 'ended', 'last_seen')
  if launch.began then
    -- Where a process takes over from itself, the earlier launch was over when this connection came.
    launch.earlier_began = launch.began
    launch.earlier_last_seen = launch.last_seen or int(math.max(process[4] - 1, launch.began))
    call('HSET', Launches.LAUNCH, 'earlier_began', launch.began, 'earlier_last_seen', launch.earlier_last_seen)
    call('UNLINK', Launches.LOST, Launches.ROLES)
    call('SUNIONSTORE', UNTOLD, Seats.CATALOG)
  end
  launch.began = int(now())
  note_time()
  call('HSET', Launches.LAUNCH, 'began', launch.began, 'owner', ME, 'process', args.process, 'pid', process[1],
    'host', process[2], 'role', process[3])
  call('HSET', PREFIX .. 'member:' .. ME, 'seen', launch.began)
  if tell_some_objects() then return {'more'} end
end
call('SADD', Launches.TRAINERS, ME)
call('HSET', PREFIX .. 'member:' .. ME, 'trains', 1)
return {'ok', Launches.token()}
