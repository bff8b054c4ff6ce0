-- Launches, and the rule for who belongs to one.
--
-- A launch lasts from `begin` until the member that began it, its owner, ends. Whoever is there during that time
-- belongs to it. So a worker that outlives its trainer belongs to several launches, and a process that comes and goes
-- between two belongs to none. Ranks may be started again within a launch, or without any, and the same rule tells
-- their starts apart: they belong together if they were there at the same time.

local Presence = require('run.presence')
local M = ...

-- `began` is the latest launch's time, which also names it. It has the `owner` with its `process`, `pid`, `host` and
-- `role`. Once it is over, `ended` says how, and `last_seen` is the owner's last sign of life. `earlier_last_seen` is
-- that of the launch before.
M.LAUNCH = PREFIX .. 'launch'
M.TRAINERS = PREFIX .. 'launch:trainers' -- the living members that train in it
M.LOST = PREFIX .. 'launch:lost' -- "role index" of each process that has failed for good -> how many its role has
M.ROLES = PREFIX .. 'launch:roles' -- role -> "lost total cause", where the cause is that of the latest loss

local launch = hash(M.LAUNCH)
M.latest = launch

local function field(member, name) return call('HGET', PREFIX .. 'member:' .. member, name) end

-- What `begin` and `launch` hand to the processes that they start.
function M.token() return launch.began and call('HGET', RUN, 'epoch') .. ':' .. launch.began or '' end

-- When a member came. One that has the launch's token counts as there from its beginning.
function M.arrival(member) return tonumber(field(member, 'arrived') or 0) end

-- The owner's last sign of life, or nil if the launch is under way or there has been none. A killed owner's connection
-- closes at once, so this need not wait until its death is known.
function M.end_time()
  if launch.began and not launch.ended and launch.owner ~= MEMBER and Presence.is_connected(launch.owner) == false then
    return tonumber(field(launch.owner, 'seen'))
  end
  return tonumber(launch.last_seen or '')
end

-- Stored beside a deed that a later launch may have to undo, to say who has done it.
function M.signature(member) return int(now()) .. ' ' .. int(M.arrival(member)) .. ' ' .. member end

-- Whether the signer belonged to the launch that lasted from `began` to `last_seen`.
function M.belonged(signature, began, last_seen)
  local at, arrived, member = string.match(signature or '', '^(%d+) (%d+) (%S+)$')
  if not (at and last_seen) or tonumber(arrived) > tonumber(last_seen) then return false end
  return math.max(at, field(member, 'seen') or 0) >= tonumber(began) or Presence.is_alive(member)
end

-- Whether a member's seat has ended with an earlier launch, though that may only have been found out in this one.
function M.ended_earlier(member, seat)
  if not launch.earlier_last_seen or M.arrival(member) > tonumber(launch.earlier_last_seen) then return false end
  return tonumber(seat.state == 'dead' and field(member, 'seen') or seat.ended) < tonumber(launch.began)
end

-- A reader is told of the failures since it opened, and of all those of the launch that is under way.
function M.failures_count_from(opened)
  return launch.began and not M.end_time() and math.min(opened, launch.began) or opened
end

-- The role "trainer" counts too, so that a job which begins no launch can say who its trainer is.
function M.is_trainer(member) return field(member, 'trains') == '1' or field(member, 'role') == 'trainer' end

-- For each role that has lost processes: why the latest has failed, and whether it was the role's last.
function M.losses()
  local losses = {}
  for _, text in ipairs(call('HVALS', M.ROLES)) do
    local lost, total, cause = string.match(text, '^(%d+) (%d+) (.*)$')
    losses[#losses + 1] = {cause = cause, is_whole_role = tonumber(lost) >= tonumber(total)}
  end
  return losses
end

function M.has_lost_a_role()
  for _, loss in ipairs(M.losses()) do
    if loss.is_whole_role then return true end
  end
  return false
end

-- What `were_together` must know of a rank's handle. It is plain data, so that it can be stored and outlast the seat.
-- `active` is the handle's last sign of life.
function M.trace(id, seat)
  local member = call('HMGET', PREFIX .. 'member:' .. member_of(id), 'host', 'pid', 'born', 'seen')
  return {seat = id, opened = seat.opened, process = (member[1] or '') .. ' ' .. (member[2] or ''),
    born = member[3] or seat.opened, active = seat.state ~= 'dead' and seat.ended or member[4] or seat.opened,
    has_closed = seat.state == 'closed'}
end

-- Whether two ranks are of one start: no launch has ended between the opening of their handles, and the first was there
-- before the `other` was last `active`. A rank is there once its process runs, since a quick one may be done before a
-- slow one opens its handle. But a process whose handle has failed or been replaced is there anew with its next one.
function M.were_together(rank, other)
  local boundary = tonumber(launch.earlier_last_seen or 0)
  if (tonumber(rank.opened) <= boundary) ~= (tonumber(other.opened) <= boundary) then return false end
  local is_anew = rank.process == other.process and not other.has_closed
  return tonumber(is_anew and rank.opened or rank.born) <= tonumber(other.active)
end
