-- What the scripts that all objects share need to know of a replay buffer.

local Items = require('replay.items')
local Limiter = require('delivery.limiter')
local Pins = require('delivery.pins')
local Sampling = require('replay.sampling')
local Writers = require('delivery.writers')
local M = ...

M.on_configure, M.undo_launch = Writers.forget_waits, Writers.undo_launch
M.on_former_writer_failed = Writers.former_writer_failed

function M.modules_with_jobs() return {Items, Sampling, Pins} end
function M.least_stored() return limit('min_items') end
function M.end_read(read) Items.end_read(read) end

function M.on_left(id, seat)
  Writers.writer_left(id, seat)
  Pins.drop_pins(id)
end

function M.conflict(value)
  local rate = value('samples_per_insert')
  if value('min_items') > (value('max_items') or math.huge) then
    return 'min_items is above max_items, so nothing could ever be sampled'
  elseif rate and rate > (value('max_uses') or math.huge) then
    return 'samples_per_insert is above max_uses, so the samples could never keep up'
  end
  return Limiter.conflict(value)
end

function M.stats()
  local stats = Writers.writer_stats()
  stats.cooling, stats.sampled = call('ZCARD', Items.COOLING), counter('sampled')
  return stats
end
