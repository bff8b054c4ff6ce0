-- Does one page of bringing a run from format 1 or 2 to format 3. A repeat does the next page.
--
-- Clients of an earlier format would damage the new layout, so none may be running. The caller passes the time of its
-- first try as `since`, and a heartbeat after that time proves that one is. Otherwise all old members are fenced, and
-- the new format keeps them from joining again. An old client could still inspect an object, which also writes to it,
-- but only one that it finds in its catalog. That is why each format lists the objects under another key.

local Gate = require('run.gate')
local Members = require('run.members')
local Presence = require('run.presence')
local Seats = require('run.seats')

local UNCONVERTED = PREFIX .. 'unconverted'
local QUIET_MICROSECONDS = 5000000 -- a member beats every second, unless there are hundreds

local format = call('HGET', RUN, 'format')
if not format or format == '3' then return {'ok'} end
Gate.allow_over_maxmemory()
local members = call('ZREVRANGE', Presence.ALIVE, 0, 99)
if format ~= 'upgrading to 3' then
  local pause = math.max(1, call('ZCARD', Presence.ALIVE) / 300) * QUIET_MICROSECONDS
  for _, member in ipairs(members) do
    local known = hash(PREFIX .. 'member:' .. member)
    if args.since and tonumber(known.seen) > args.since then return {'in_use', known.pid, known.host} end
    if now() - known.seen < math.min(pause, tonumber(known.timeout)) then return {'more', int(args.since or now())} end
  end
  call('HSET', RUN, 'format', 'upgrading to 3')
  call('SUNIONSTORE', UNCONVERTED, UNCONVERTED, unpack(Seats.EARLIER_CATALOGS))
  call('UNLINK', unpack(Seats.EARLIER_CATALOGS))
end
for _, member in ipairs(members) do
  if work_left <= 0 then break end
  local known = hash(PREFIX .. 'member:' .. member)
  Members.end_member(member, 'dead', '', math.min(now(), known.seen + known.timeout))
end
-- Each object converts its own keys, as a job that comes before any other call on it.
for _, scope in ipairs(call('SPOP', UNCONVERTED, PAGE / 4)) do
  call('SADD', Seats.CATALOG, scope)
  call('UNLINK', PREFIX .. scope .. 'blocked', PREFIX .. scope .. 'wake_at')
  call('LPUSH', PREFIX .. scope .. 'jobs', cjson.encode({name = 'upgrade', caller = ME}))
end
if call('EXISTS', Presence.ALIVE, UNCONVERTED) > 0 then return {'more', int(now())} end
call('HSET', RUN, 'format', 3)
return {'ok'}
