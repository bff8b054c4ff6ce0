-- Whether more rows can still come to a stage.

local Items = require('table.items')
local Launches = require('run.launches')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Members = require('run.members')
local Rows = require('table.rows')
local Writers = require('delivery.writers')
local M = ...

-- `state.redo_takers` lists the stages that have taken with `redo`, and `state.redo_targets` those that they named.
local function is_among(field, stage)
  return string.find(' ' .. (state[field] or '') .. ' ', ' ' .. stage .. ' ', 1, true)
end

local function enlist(field, stage)
  if not is_among(field, stage) then remember(field, (state[field] or '') .. ' ' .. stage) end
end

function M.note_redo(taker, target)
  enlist('redo_takers', taker)
  enlist('redo_targets', target)
end

local function is_taken(stage)
  for _, seat in ipairs(call('HKEYS', Writers.WRITERS)) do
    spend(0.1)
    if call('HEXISTS', PREFIX .. 'seat:' .. seat, 'takes ' .. stage) == 1 then return true end
  end
end

-- In a new launch, a stage's readers may still be starting. They are expected until one of them has left.
function M.expect_reader(stage, is_expected) remember('expects ' .. stage, is_expected and 1 or nil) end

function M.has_reader(stage)
  return is_taken(stage) or Writers.awaits_replacement() or (state['expects ' .. stage] and not Launches.end_time())
end

local FAILED = OBJECT .. 'failed_stages' -- stage -> "time note" of its reader that has failed last

function M.note_failure(stage, member, ending)
  if Launches.is_trainer(member) then return end -- workers wait for the next trainer
  call('HSET', FAILED, stage, ending.ended .. ' ' .. Members.failure_note(member, ending))
  remember('has_failed_stages', 1)
end

function M.forget_failures(stages)
  if not state.has_failed_stages then return end
  in_pieces('HDEL', FAILED, stages)
  if call('EXISTS', FAILED) == 0 then remember('has_failed_stages', nil) end
end

-- Whether the oldest row that waits for the stage `failed` is not ready for `stage`, and has no stage at work on it.
local function is_stuck_at(failed, stage, failures)
  local oldest = call('ZRANGE', Rows.waiting_spans(failed), 0, 0)[1]
  local span = oldest and Rows.span_at(oldest + 0)
  if not span or span.stages[stage] ~= Rows.UNREADY then return false end
  for other, status in pairs(span.stages) do
    if status == Rows.LEASED or (status == Rows.WAITING and not failures[other]) then return false end
  end
  return true
end

-- The note of a failure that has left a stage without readers, and with rows that only it can bring on to `stage`.
function M.stranded_by(stage, opened)
  local failures = state.has_failed_stages and hash(FAILED) or {}
  for failed, failure in pairs(failures) do
    local at, note = string.match(failure, '^(%d+) (.*)$')
    if tonumber(at) >= Launches.failures_count_from(opened) and is_stuck_at(failed, stage, failures)
      and not is_taken(failed) and (not Writers.awaits_replacement(at) or Launches.has_lost_a_role()) then
      return 'stage ' .. failed .. ': ' .. note
    end
  end
end

-- Rows that a stage's ranks could not share evenly stay stored for good, and nobody should wait for them.
function M.note_remainder(stage)
  if recall('remainder ' .. stage) == Items.ready(stage) then return end
  remember('remainder ' .. stage, Items.ready(stage))
  wake('data')
end

function M.remainder_of(stage)
  return recall('remainder ' .. stage) == Items.ready(stage) and Items.ready(stage) or 0
end

local function is_empty_but_for_remainders()
  local most = 0
  for _, stage in ipairs(split(state.redo_takers)) do most = math.max(most, M.remainder_of(stage)) end
  return counter('items') <= most and call('EXISTS', Marks.RETAINED) == 0
end

-- Whether a stage that takes with `redo` still has rows, any of which it might send back.
function M.may_send_back()
  for _, stage in ipairs(split(state.redo_takers)) do
    local ready = Items.ready(stage) - M.remainder_of(stage)
    if ready + Rows.rows_in(stage, Rows.UNREADY) + Rows.rows_in(stage, Rows.LEASED) > 0 then return true end
  end
  return false
end

-- Whether a stage that has no rows left must stay, since `redo` may yet give it some. The stages between the one that
-- is named and the one that names it must stay as well, or a group that is sent back would never return.
function M.may_get_rows_back(stage)
  if not state.redo_takers or Items.ready(stage) > 0 then return false end
  if is_among('redo_targets', stage) then return not is_empty_but_for_remainders() end
  return not is_among('redo_takers', stage) and M.may_send_back()
end

-- From now on a group may be down to one row, so readers that wait for a number of rows must ask again.
function M.note_small_groups()
  if not state.has_partials then wake('data') end
  remember('has_partials', 1) -- the stored format fixes this name
end

function M.has_no_room()
  return state.is_full or counter('items') + limit('group_size') > (limit('max_rows') or math.huge)
end

-- Whether nothing will move until this take returns: no new group fits, nobody else is at work, and the readers of
-- every other stage wait for more rows than it has.
function M.is_stuck(job)
  if not M.has_no_room() then return false end
  local holder = job.team and job.team.name .. '/' .. job.team.place or ME
  for _, stage in ipairs(Items.groups()) do
    local is_own, ready = stage == job.group, Items.ready(stage)
    if Rows.rows_in(stage, Rows.LEASED) > 0 and not (is_own and call('EXISTS', Leases.holds(holder)) == 1) then
      return false
    end
    if not is_own and ready > 0 and ready >= recall('wake_at ' .. stage) then return false end
  end
  return true
end

-- In a full table, a group that was sent back may be too small for the batch that its stage's readers ask for, and no
-- more can come. Those readers then get a short batch. The stage that is waiting for the group wakes them.
function M.must_take_short(job)
  if not (state.redo_takers and M.is_stuck(job)) then return false end
  if not is_among('redo_takers', job.group) then return true end
  for _, stage in ipairs(Items.groups()) do
    if Items.ready(stage) > 0 and not is_among('redo_takers', stage) then wake('data:' .. stage) end
  end
  return false
end
