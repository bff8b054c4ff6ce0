-- Who writes to an object, and whether they have all finished or failed.

local Budget = require('delivery.budget')
local Ending = require('delivery.ending')
local Items = require('kind.items')
local Presence = require('run.presence')
local M = ...

M.WRITERS = OBJECT .. 'writers' -- seat -> how many `producer()` blocks it is inside
local FAILURES = OBJECT .. 'failures' -- "time group note" of writers that nobody has replaced
local KEPT_FAILURES = 1000

-- Once anyone has used `producer()`, only such blocks decide whether the writers have finished or failed.
local function is_counting_producers() return state.inside ~= nil end

function M.note_writer()
  if call('HSETNX', M.WRITERS, ME, 0) == 1 and not is_counting_producers() then call('DEL', FAILURES) end
end

local function note_failure(at, group, note)
  call('RPUSH', FAILURES, at .. ' ' .. group .. ' ' .. note)
  call('LTRIM', FAILURES, -KEPT_FAILURES, -1)
end

function M.start_over()
  Ending.reopen()
  remember('departed', nil)
  call('DEL', FAILURES)
end

local function has_seen_all_producers()
  return recall('inside') + recall('departed') + call('LLEN', FAILURES) >= (Items.expected_producers() or 1)
end

-- Sets how many `producer()` blocks a seat is inside. If there is a `note`, those that it has left have failed.
function M.set_producers(seat, inside, note, at)
  local before = tonumber(call('HGET', M.WRITERS, seat) or 0)
  if not is_counting_producers() then call('DEL', FAILURES) end
  call('HSET', M.WRITERS, seat, inside)
  for _ = before + 1, inside do
    if has_seen_all_producers() then call('LPOP', FAILURES) end -- it takes a failed one's place
    remember('inside', recall('inside') + 1)
  end
  if before > inside then
    remember('inside', recall('inside') - (before - inside))
    if not note then remember('departed', recall('departed') + before - inside) end
    for _ = 1, note and math.min(before - inside, KEPT_FAILURES) or 0 do note_failure(at, '=', note) end
  end
  if before > inside and recall('inside') == 0 then
    local expected = Items.expected_producers()
    local replaced = expected or call('EXISTS', FAILURES) == 0
    if replaced and recall('departed') >= (expected or 1) then Ending.finish() else wake('data') end
  end
end

function M.writer_left(id, seat)
  if seat.token then Budget.unblock(seat.token) end
  local inside = tonumber(call('HGET', M.WRITERS, id) or '')
  if not inside then return end
  local process = call('HMGET', PREFIX .. 'member:' .. member_of(id), 'pid', 'host', 'role')
  local role = string.gsub(process[3] or '', '%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end)
  local note = seat.state ~= 'closed' and (role ~= '' and role .. ', ' or '') .. 'process ' .. (process[1] or '?')
    .. ' on ' .. (process[2] or '?') .. ' (' .. seat.state .. ')\n' .. seat.error
  if inside > 0 then
    M.set_producers(id, 0, note, seat.ended)
  elseif note and not is_counting_producers() then
    note_failure(seat.ended, seat.group or '=', note)
  end
  call('HDEL', M.WRITERS, id)
end

function M.latest_failures(opened, supplies)
  local notes = {}
  for _, failure in ipairs(call('LRANGE', FAILURES, -8, -1)) do
    local at, group, note = string.match(failure, '^(%d+) (%S+) (.*)$')
    if tonumber(at) >= opened and (not supplies or supplies(group)) then notes[#notes + 1] = note end
  end
  return notes
end

-- Whether the caller's `replacement_timeout` has yet to run out since the latest failure.
function M.awaits_replacement()
  local patience = Presence.replacement_timeout()
  local latest = patience > 0 and call('LINDEX', FAILURES, -1)
  return latest and now() < tonumber(string.match(latest, '^%d+')) + patience
end

-- The notes of writers that have failed since `opened`, if nobody is left to write. Where readers
-- write too, `supplies(group)` says whether the readers of a group could end the caller's wait.
function M.failures_since(opened, supplies)
  if call('EXISTS', FAILURES) == 0 or M.awaits_replacement() then return end
  if is_counting_producers() then
    if recall('inside') > 0 or not has_seen_all_producers() then return end
  else
    for _, seat in ipairs(call('HKEYS', M.WRITERS)) do
      if not supplies then return end
      if seat ~= ME and supplies(call('HGET', PREFIX .. 'seat:' .. seat, 'group') or '=') then return end
    end
  end
  local notes = M.latest_failures(opened, supplies)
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
