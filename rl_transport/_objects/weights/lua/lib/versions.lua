-- Published weights. A serial orders them; it is a time, so it is not reused after a rollback.

local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local Pins = require('delivery.pins')
local Uploads = require('weights.uploads')
local M = ...

M.ORDER = OBJECT .. 'order' -- serial -> serial, for the versions that are not retained
M.RETAINED = OBJECT .. 'retained' -- the same, for those that are
M.RETAINED_LABELS = OBJECT .. 'retained_labels' -- label -> serial
M.LABELS = OBJECT .. 'labels' -- "label serial" for every version, sorted as text
-- serial -> "label size payload", about the record. For a version in pieces, that holds the manifest, and there follow
-- the size of the values, the bytes of the uploads made for it, and the host on which its writer has left it, or "-".
M.VERSIONS = OBJECT .. 'versions'
M.RECORDS = OBJECT .. 'records' -- serial -> record
M.DRAFTS = OBJECT .. 'version_drafts' -- serial -> the drafts of a version in pieces
M.ORDINALS = OBJECT .. 'ordinals' -- serial -> ordinal, for the versions that may outlast a later one
M.LOADED = OBJECT .. 'loaded' -- seat -> the ordinal of the version that it has, unless that is long outdated
M.FAILED_READER = OBJECT .. 'failed_reader' -- "time note" of the last one
M.ON_HOSTS = OBJECT .. 'on_hosts' -- host tag -> the serials of the versions that lie in its shared memory

-- The last result is empty unless the version is in pieces.
function M.parse_version(text) return string.match(text, '^(%S+) (%d+) (%S+) ?(.*)$') end

function M.newest()
  local serial, retained = call('ZRANGE', M.ORDER, -1, -1)[1], call('ZRANGE', M.RETAINED, -1, -1)[1]
  return retained and tonumber(retained) > tonumber(serial or 0) and retained or serial
end

function M.labelled(label)
  local found = call('ZREVRANGEBYLEX', M.LABELS, '(' .. label .. '!', '[' .. label .. ' ', 'LIMIT', 0, 1)[1]
  return found and string.match(found, ' (%d+)$')
end

-- A version's ordinal is its place among all publications, from 1. While all later ones are stored, counting finds it.
function M.ordinal(serial)
  local later = '(' .. serial
  return call('HGET', M.ORDINALS, serial)
    or int(counter('produced') - call('ZCOUNT', M.ORDER, later, '+inf') - call('ZCOUNT', M.RETAINED, later, '+inf'))
end

function M.keep_ordinal(serial) call('HSET', M.ORDINALS, serial, M.ordinal(serial)) end

-- Readers keep these in their host's shared memory, where they have room.
function M.some_retained() return call('ZRANGE', M.RETAINED, -PAGE, -1) end

function M.remove_version(serial, outcome)
  local label, size, payload, of_pieces = M.parse_version(call('HGET', M.VERSIONS, serial))
  if call('ZREM', M.ORDER, serial) == 0 then
    call('ZREM', M.RETAINED, serial)
    call('HDEL', M.RETAINED_LABELS, label)
  end
  call('ZREM', M.LABELS, label .. ' ' .. serial)
  call('HDEL', M.VERSIONS, serial)
  call('HDEL', M.RECORDS, serial)
  call('HDEL', M.ORDINALS, serial)
  Payloads.free(payload)
  if of_pieces ~= '' then
    Uploads.free_drafts(split(call('HGET', M.DRAFTS, serial)))
    call('HDEL', M.DRAFTS, serial)
  end
  count('items', -1)
  count('bytes', -tonumber(size))
  count(outcome, 1)
end

-- Counts a retained version towards `keep` again.
function M.release(label)
  local serial = call('HGET', M.RETAINED_LABELS, label)
  if not serial then return end
  call('HDEL', M.RETAINED_LABELS, label)
  call('ZREM', M.RETAINED, serial)
  call('ZADD', M.ORDER, serial, serial)
end

-- `pinned` counts the old versions that it has had to pass over.
function M.prune_step(job)
  local serial = call('ZRANGE', M.ORDER, job.pinned, job.pinned)[1]
  if call('ZCARD', M.ORDER) - job.pinned <= limit('keep') then return true end
  if Pins.is_pinned(serial) then
    M.keep_ordinal(serial)
    job.pinned = job.pinned + 1
  else
    M.remove_version(serial, 'consumed')
  end
  spend(1)
end

function M.prune() Jobs.start_job('prune', M.prune_step, {pinned = 0}) end

function M.last_label() return tonumber(state.label or '') end
