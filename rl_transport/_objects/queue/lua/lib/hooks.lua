-- What the scripts that all objects share need to know of a queue.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Leases = require('delivery.leases')
local Pacing = require('delivery.pacing')
local Putting = require('queue.putting')
local Reservations = require('queue.reservations')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')
local Taking = require('delivery.taking')
local Upgrading = require('queue.upgrading')
local Writers = require('delivery.writers')
local M = ...

M.void_team, M.void_leases, M.void_unclaimed = Leases.void_team, Leases.void_leases, Leases.void_unclaimed
M.on_configure = Writers.forget_waits
M.on_former_writer_failed = Writers.former_writer_failed

function M.upgrade() return Upgrading.upgrade_step() end
function M.modules_with_jobs() return {Leases, Taking, Groups, DeadLetters, Reservations, Putting} end

function M.undo_launch(job, is_earlier) return Reservations.note_launch() and Writers.undo_launch(job, is_earlier) end

function M.expected_producers() return limit('producers') end

function M.conflict(value) return Pacing.conflict(value) end

function M.on_open(seat, previous, forked)
  if previous == '' then
    for _, group in ipairs(split(seat.groups or '')) do Groups.add_group(group) end
  elseif not forked and tonumber(seat.producing or 0) > 0 then
    Writers.set_producers(ME, tonumber(seat.producing))
  end
end

function M.on_left(id, seat)
  Leases.reader_left(id, seat)
  Writers.writer_left(id, seat)
  Reservations.cancel_reservations(id, seat)
end

function M.on_silence(id, seat, is_silent_now)
  if not is_silent_now then return end
  Leases.reader_fell_silent(id)
  Reservations.cancel_reservations(id, seat)
end

function M.stats()
  local stats, oldest = Writers.writer_stats(), #Items.groups() == 0 and Stream.following(0, 1)[1]
  stats.depth, stats.groups = Items.depth(), #Items.groups()
  for _, group in ipairs(Items.groups()) do
    stats['waiting:' .. group] = Items.ready(group)
    local id = Suspects.next_up(group) or call('ZRANGE', Groups.waiting_set(group), 0, 0)[1]
      or Stream.following(recall('pulled ' .. group), 1)[1]
    id = id and Stream.stored_among({id})[1] -- an observer may be looking at an earlier format
    if id and (not oldest or tonumber(id) < tonumber(oldest)) then oldest = id end
  end
  stats.oldest_age_us = oldest and math.max(0, server_time() - Stream.time_of(oldest)) or 0
  stats.in_flight, stats.kept_bytes = counter('in_flight'), counter('kept_bytes')
  stats.dead_letters, stats.reserved = call('ZCARD', DeadLetters.DEAD_LETTERS), call('ZCARD', Pacing.RESERVED)
  stats.late = counter('late')
  stats.producers, stats.version = recall('inside'), tonumber(state.version or '')
  return stats
end
