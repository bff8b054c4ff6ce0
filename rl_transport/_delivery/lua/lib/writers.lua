-- Who writes to an object, and whether they have all finished or failed.

local Budget = require('delivery.budget')
local Ending = require('delivery.ending')
local Hooks = require('kind.hooks')
local Launches = require('run.launches')
local Members = require('run.members')
local Presence = require('run.presence')
local Seats = require('run.seats')
local M = ...

M.WRITERS = OBJECT .. 'writers' -- seat -> how many `producer()` blocks it is inside
local FAILURES = OBJECT .. 'failures' -- "time group note" of writers that nobody has replaced
local KEPT_FAILURES = 1000
-- In place of a group: a writer that takes no items; a handle that had neither read nor written; a trainer.
local NO_GROUP, UNDECIDED, TRAINER = '=', '?', '!'
local LOSSES = PREFIX .. 'launch:roles' -- Launches.ROLES, without the cost of loading that module at every read

-- Once anyone has used `producer()`, only such blocks decide whether the writers have finished or failed.
local function is_counting_producers() return state.inside ~= nil end

-- How many `producer()` blocks to expect, where the kind has such blocks and the user has said.
local function expected_producers() return Hooks.expected_producers and Hooks.expected_producers() end

function M.note_writer()
  if call('HSETNX', M.WRITERS, ME, 0) == 1 and not is_counting_producers() then call('DEL', FAILURES) end
end

local function note_failure(member, at, group, note)
  call('RPUSH', FAILURES, at .. ' ' .. (Launches.is_trainer(member) and TRAINER or group) .. ' ' .. note)
  call('LTRIM', FAILURES, -KEPT_FAILURES, -1)
end

function M.start_over()
  Ending.reopen()
  call('DEL', FAILURES)
end

local function has_seen_all_producers()
  return recall('inside') + recall('departed') + call('LLEN', FAILURES) >= (expected_producers() or 1)
end

-- Sets how many `producer()` blocks a seat is inside. If there is a `note`, those that it has left have failed.
function M.set_producers(seat, inside, note, at)
  local member, before = member_of(seat), tonumber(call('HGET', M.WRITERS, seat) or 0)
  if not is_counting_producers() and not expected_producers() then call('DEL', FAILURES) end
  call('HSET', M.WRITERS, seat, inside)
  for _ = before + 1, inside do
    if has_seen_all_producers() then call('LPOP', FAILURES) end -- it takes a failed one's place
    remember('inside', recall('inside') + 1)
  end
  if before > inside then
    remember('inside', recall('inside') - (before - inside))
    if not note then remember('departed', recall('departed') + before - inside) end
    for _ = 1, note and math.min(before - inside, KEPT_FAILURES) or 0 do note_failure(member, at, NO_GROUP, note) end
    if not Ending.is_finished() then Ending.sign(member) end
  end
  if before > inside and recall('inside') == 0 then
    local expected = expected_producers()
    local replaced = expected or call('EXISTS', FAILURES) == 0
    if replaced and recall('departed') >= (expected or 1) then Ending.finish(nil, member) else wake('data') end
  end
end

function M.writer_left(id, seat)
  if seat.token then Budget.unblock(seat.token) end
  local member, inside = member_of(id), tonumber(call('HGET', M.WRITERS, id) or '')
  local note = seat.state ~= 'closed' and Members.failure_note(member, seat)
  if seat.is_earlier then
    if (inside or 0) > 0 then remember('inside', recall('inside') - inside) end
  elseif not inside then
    local may_be_missed = not is_counting_producers() or expected_producers()
    if note and not seat.has_read and may_be_missed then note_failure(member, seat.ended, UNDECIDED, note) end
  elseif inside > 0 then
    M.set_producers(id, 0, note, seat.ended)
  elseif not is_counting_producers() then
    if note then note_failure(member, seat.ended, seat.group or NO_GROUP, note) end
    if not note then Members.note_former_writer(member, seat.group or NO_GROUP) end
  end
  call('HDEL', M.WRITERS, id)
end

function M.former_writer_failed(ending)
  if is_counting_producers() then return end
  note_failure(ending.member, ending.ended, ending.detail, Members.failure_note(ending.member, ending))
end

function M.undo_launch(_, is_earlier)
  Ending.undo_launch(is_earlier)
  call('DEL', FAILURES)
  return true
end

-- Whether another process has a handle that has neither read nor written, and so may be about to write.
local function has_undecided_handle()
  for _, seat in ipairs(call('SRANDMEMBER', OBJECT .. 'seats', PAGE / 4)) do
    if member_of(seat) ~= MEMBER and not Seats.seat_field(seat, 'has_read')
      and call('HEXISTS', M.WRITERS, seat) == 0 and not Launches.is_trainer(member_of(seat)) then return true end
  end
end

-- Whether the failure of such a writer may have left the caller with nobody to wait for.
local function is_missed(group, supplies)
  if group == TRAINER then return Launches.is_trainer(MEMBER) end -- workers wait for the next trainer
  if group == UNDECIDED then return not has_undecided_handle() end
  return not supplies or supplies(group)
end

function M.latest_failures(since, supplies)
  local notes, missed = {}, {}
  for _, failure in ipairs(call('LRANGE', FAILURES, -8, -1)) do
    local at, group, note = string.match(failure, '^(%d+) (%S+) (.*)$')
    if missed[group] == nil then missed[group] = is_missed(group, supplies) or false end
    if tonumber(at) >= since and missed[group] then notes[#notes + 1] = note end
  end
  for _, loss in ipairs(#notes == 0 and Launches.losses() or {}) do notes[#notes + 1] = loss.cause end
  return notes
end

-- Whether the caller's `replacement_timeout` has yet to run out since a failure, by default the latest.
function M.awaits_replacement(at)
  local patience = Presence.replacement_timeout()
  at = at or patience > 0 and string.match(call('LINDEX', FAILURES, -1) or '', '^%d+')
  return at and now() < tonumber(at) + patience
end

-- Whether all the producers that are expected have come and gone, or have been lost before they could come.
local function has_lost_the_producers()
  local gone = recall('departed') + call('LLEN', FAILURES)
  return recall('inside') == 0 and gone + call('HLEN', Launches.LOST) >= (expected_producers() or 1)
end

-- The notes of writers that have failed, if nobody is left to write. Where readers write too, `supplies(group)` says
-- whether the readers of a group could end the caller's wait.
function M.failures_since(opened, supplies)
  if call('EXISTS', FAILURES, LOSSES) == 0 then return end
  local has_lost_a_role = Launches.has_lost_a_role()
  if M.awaits_replacement() and not has_lost_a_role then return end
  if (is_counting_producers() or expected_producers()) and not has_lost_the_producers() then return end
  if not is_counting_producers() then
    for _, seat in ipairs(call('HKEYS', M.WRITERS)) do
      if not supplies then return end
      if seat ~= ME and supplies(Seats.seat_field(seat, 'group') or NO_GROUP) then return end
    end
    if call('EXISTS', FAILURES) == 0 and not has_lost_a_role then return end -- the others may be starting up
  end
  local notes = M.latest_failures(Launches.failures_count_from(opened), supplies)
  return #notes > 0 and notes or nil
end

function M.writer_stats()
  return {blocked_writers = call('ZCARD', Budget.BLOCKED), writers = call('HLEN', M.WRITERS),
    finished = Ending.is_finished() and 1 or 0}
end

function M.forget_waits()
  for _, field in ipairs({'is_full', 'wanted', 'distinct'}) do remember(field, nil) end -- the woken set them again
  wake('room')
  wake('data')
end
