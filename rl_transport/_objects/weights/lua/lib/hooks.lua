-- What the scripts that all objects share need to know of weights.

local Members = require('run.members')
local Pins = require('delivery.pins')
local Presence = require('run.presence')
local Ranks = require('weights.ranks')
local Uploads = require('weights.uploads')
local Versions = require('weights.versions')
local M = ...

local MOST_LISTED = 100

function M.modules_with_jobs() return {Versions, Pins, Uploads} end
function M.end_read(read) Pins.unpin(read) end
function M.on_configure() Versions.prune() end

function M.stats()
  local is_earlier = state.earlier and tonumber(Versions.newest() or 0) <= recall('earlier')
  return {version = Versions.last_label(), retained = call('ZCARD', Versions.RETAINED),
    from_earlier_launch = is_earlier and 1 or nil}
end

-- `state.earlier` is the serial up to which the versions are those of earlier launches. Serials are times.
function M.undo_launch(job, is_earlier)
  if is_earlier(state.publisher) then
    remember('earlier', state.serial)
  elseif recall('serial') > tonumber(job.last_seen) then
    remember('earlier', job.last_seen)
  end
  Ranks.undo_launch(job.last_seen)
  call('UNLINK', Versions.FAILED_READER)
  return true
end

-- Format 1 keeps its pins in a sorted set. They can be dropped, since an upgrade has ended all their readers. It has no
-- index of labels.
function M.upgrade(job)
  call('UNLINK', Pins.PINS)
  job.at = job.at or 0
  local serial = call('ZRANGE', Versions.ORDER, job.at, job.at)[1]
  if not serial then return true end
  call('ZADD', Versions.LABELS, 0, Versions.parse_version(call('HGET', Versions.VERSIONS, serial)) .. ' ' .. serial)
  job.at = job.at + 1
end

function M.on_open(seat, _, forked)
  if seat.rank then Ranks.on_open(seat) end
  if seat.ordinal and not forked then call('ZADD', Versions.LOADED, seat.ordinal, ME) end
end

local function drop_pins(id)
  Pins.drop_pins(id)
  Versions.prune()
end

function M.on_left(id, seat)
  drop_pins(id)
  Uploads.abandon(id, call('SMEMBERS', Uploads.drafts_of(id)))
  if seat.rank then Ranks.on_left(id, seat) end
  if seat.state ~= 'closed' then
    call('ZREM', Versions.LOADED, id)
    if not (seat.is_earlier or seat.rank) then
      call('SET', Versions.FAILED_READER, seat.ended .. ' ' .. Members.failure_note(member_of(id), seat))
    end
  end
  if call('EXISTS', Presence.host_key(id)) == 0 then call('HDEL', Versions.ON_HOSTS, Presence.host_of(id)) end
end

-- A silent reader loses its pins. If it comes back and finds its version freed, it reads the newest instead.
function M.on_silence(id, _, is_silent_now)
  if is_silent_now then drop_pins(id) end
end

-- For status: the latest versions, each as its serial, whether it is retained, and its entry; and what hosts have.
function M.contents()
  local versions = {}
  for is_retained, key in pairs({[0] = Versions.ORDER, [1] = Versions.RETAINED}) do
    for _, serial in ipairs(call('ZRANGE', key, -MOST_LISTED, -1)) do
      versions[#versions + 1] = {serial, is_retained, call('HGET', Versions.VERSIONS, serial)}
    end
  end
  return {versions, call('HGETALL', Versions.ON_HOSTS)}
end
