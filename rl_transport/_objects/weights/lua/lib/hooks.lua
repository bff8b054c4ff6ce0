-- What the scripts that all objects share need to know of weights.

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
function M.stats() return {version = Versions.last_label(), retained = call('ZCARD', Versions.RETAINED)} end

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

function M.on_open(seat)
  if seat.rank then Ranks.on_open(seat) end
end

local function drop_pins(id)
  Pins.drop_pins(id)
  Versions.prune()
end

function M.on_left(id, seat)
  drop_pins(id)
  Uploads.abandon(id, call('SMEMBERS', Uploads.drafts_of(id)))
  if seat.rank then Ranks.on_left(id, seat) end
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
