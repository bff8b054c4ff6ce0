-- What the scripts that all objects share need to know of a trajectory buffer.

local Limiter = require('delivery.limiter')
local Log = require('trajectories.log')
local Memory = require('trajectories.memory')
local Writers = require('delivery.writers')
local M = ...

M.undo_launch, M.on_former_writer_failed = Writers.undo_launch, Writers.former_writer_failed

function M.modules_with_jobs() return {Log} end
function M.least_stored() return limit('min_steps') end

function M.on_configure()
  Writers.forget_waits()
  remember('measured', nil)
  Memory.measure(0)
  Log.evict()
end

function M.on_left(id, seat)
  Writers.writer_left(id, seat)
  local source = call('HGET', Log.SOURCES, id)
  if source then
    call('HDEL', Log.SOURCES, id)
    Log.note_ending(source)
  end
end

function M.conflict(value)
  if value('min_steps') > (value('max_steps') or math.huge) then
    return 'min_steps is above max_steps, so nothing could ever be sampled'
  end
  return Limiter.conflict(value)
end

function M.stats()
  local stats = Writers.writer_stats()
  stats.sampled = counter('sampled')
  return stats
end
