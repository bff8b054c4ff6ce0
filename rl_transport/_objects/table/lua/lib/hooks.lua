-- What the scripts that all objects share need to know of a table.

local ByNumber = require('table.by_number')
local Choose = require('table.choose')
local Dropping = require('table.dropping')
local Flow = require('table.flow')
local Items = require('table.items')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Pacing = require('delivery.pacing')
local Rows = require('table.rows')
local Supply = require('table.supply')
local Taking = require('delivery.taking')
local Upgrading = require('table.upgrading')
local Writers = require('delivery.writers')
local Writing = require('table.writing')
local M = ...

M.void_team, M.void_leases, M.void_unclaimed = Leases.void_team, Leases.void_leases, Leases.void_unclaimed
M.on_configure = Writers.forget_waits

function M.upgrade(job) return Upgrading.upgrade_step(job) end

function M.modules_with_jobs() return {Leases, Taking, ByNumber, Choose, Writing, Dropping} end

function M.on_left(id, seat)
  Leases.reader_left(id, seat)
  Writers.writer_left(id, seat)
  for _, stage in ipairs(not seat.is_earlier and Items.groups() or {}) do
    if seat['takes ' .. stage] then
      Supply.expect_reader(stage, false)
      if seat.state ~= 'closed' then Supply.note_failure(stage, member_of(id), seat) end
    end
  end
end

function M.on_former_writer_failed(ending)
  Writers.former_writer_failed(ending)
  if Marks.has_group(ending.detail) then Supply.note_failure(ending.detail, ending.member, ending) end
end

function M.undo_launch(job, is_earlier)
  remember('launches', recall('launches') + 1)
  Pacing.note_launch()
  Supply.forget_failures(Items.groups())
  for _, stage in ipairs(Items.groups()) do Supply.expect_reader(stage, true) end
  return Writers.undo_launch(job, is_earlier)
end

function M.on_silence(id, _, is_silent_now)
  if is_silent_now then Leases.reader_fell_silent(id) end
end

function M.conflict(value, stored)
  local stages, timeouts = cjson.decode(stored.stages), cjson.decode(stored.lease_timeout)
  for stage in pairs(next(stages) and type(timeouts) == 'table' and timeouts or {}) do
    if not stages[stage] then return 'lease_timeout names ' .. stage .. ', which is not among the stages' end
  end
  return Pacing.conflict(value)
end

function M.on_review()
  for _, stage in ipairs(Items.has_lease_timeout() and Items.groups() or {}) do Leases.end_overdue(stage) end
end

-- The oldest lease of each stage that has one, and the recent flow of each that has taken rows.
function M.contents()
  local oldest, flows = {}, {}
  for _, stage in ipairs(Items.groups()) do
    oldest[#oldest + 1], flows[#flows + 1] = Leases.describe_oldest(stage), Flow.recent(stage)
  end
  return {oldest, flows}
end

function M.stats()
  local stats = Writers.writer_stats()
  stats.redone, stats.lease_timeouts = counter('redone'), counter('lease_timeouts')
  stats.in_flight, stats.kept_bytes = counter('in_flight'), counter('kept_bytes')
  stats.has_rows = recall('has_rows')
  for _, name in ipairs({'dropped_unused', 'dropped_failed', 'unarchived'}) do stats[name] = counter(name) end
  stats.reserved, stats.version = call('ZCARD', Pacing.RESERVED), tonumber(state.version or '')
  for _, stage in ipairs(Items.groups()) do
    stats['unready:' .. stage], stats['waiting:' .. stage] = Rows.rows_in(stage, Rows.UNREADY), Items.ready(stage)
    stats['leased:' .. stage] = Rows.rows_in(stage, Rows.LEASED)
    local _, taken, waited, completed, worked = Flow.totals(stage)
    stats['taken:' .. stage], stats['waited_us:' .. stage] = taken, waited * 1000
    stats['completed:' .. stage], stats['worked_us:' .. stage] = completed, worked * 1000
  end
  return stats
end
