-- Adds a member, and creates the run if it is new. A repeat changes nothing. `is_rolled_back` says that the server has
-- lost calls of the member that this one `replaces`. "lost" means that the run which the caller knew is gone.
-- `token` names the launch that has started the caller. One that `trains` in it is "superseded" by a later launch.

local Gate = require('run.gate')
local Launches = require('run.launches')
local Members = require('run.members')
local Presence = require('run.presence')

local stored = call('HMGET', RUN, 'epoch', 'format', 'clock_at')
if args.known_epoch ~= '' and stored[1] ~= args.known_epoch then return {'lost'} end
if stored[1] and stored[2] ~= args.format then return {'format', stored[2]} end
local launch, epoch, began = Launches.latest, string.match(args.token, '^(.*):(%d+)$')
began = epoch == stored[1] and tonumber(began)
if args.trains == 1 and began and began < tonumber(launch.began or 0) then return {'superseded'} end
Gate.allow_over_maxmemory()
if not stored[1] then
  call('HSET', RUN, 'epoch', args.new_epoch, 'format', args.format, 'clock', 0, 'clock_at', int(now()))
end
local key = PREFIX .. 'member:' .. ME
if call('EXISTS', key) == 0 then
  local was_up = stored[3] and now() - tonumber(stored[3]) < args.uptime
  local clock = Members.advance_clock(was_up and args.uptime or 0)
  if args.replaces ~= '' then Members.end_member(args.replaces, 'dead', '', now()) end
  Members.reap(clock)
  call('ZADD', Presence.ALIVE, int(clock + args.timeout), ME)
  call('SADD', Presence.host_key(ME), ME)
  call('HSET', key, 'state', 'alive', 'host', args.host, 'pid', args.pid, 'timeout', int(args.timeout),
    'seen', int(now()), 'joined', int(now()), 'born', int(now() - args.process_age), 'listens', 1,
    'role', args.role, 'replacement_timeout', args.replacement_timeout,
    'arrived', call('HGET', PREFIX .. 'member:' .. args.replaces, 'arrived') or int(began or now()))
  if args.trains == 1 and began then
    call('SADD', Launches.TRAINERS, ME)
    call('HSET', key, 'trains', 1)
  end
  if launch.owner == args.replaces then -- it was wrongly taken for dead, so its launch goes on
    call('HSET', Launches.LAUNCH, 'owner', ME)
    call('HDEL', Launches.LAUNCH, 'ended', 'last_seen')
  end
  -- A process that comes back after it was found gone was looked for on another machine with the
  -- same host tag, as cloned virtual machines have. From then on, only its heartbeat counts.
  if args.replaces ~= '' and call('HEXISTS', PREFIX .. 'member:' .. args.replaces, 'found_gone') == 1 then
    call('HSET', key, 'found_gone', 1)
  elseif args.watches == 1 then
    call('SADD', Members.watch_key(ME) .. ':members', ME)
  end
  call('HSET', key .. ':lanes', 'calls', 0)
end
-- Only the latest ended members are remembered. If the replaced member is unknown although it is too recent to have
-- been forgotten, a rollback has undone its joining.
local calls = args.replaces ~= '' and call('HGET', PREFIX .. 'member:' .. args.replaces .. ':lanes', 'calls')
local can_tell = calls or args.joined > tonumber(call('HGET', RUN, 'forgotten') or 0)
return {'ok', stored[1] or args.new_epoch, call('HGET', key, 'joined'),
  can_tell and tonumber(calls or 0) < args.confirmed and 1 or 0}
