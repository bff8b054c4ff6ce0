-- What an archive has yet to write: the rows that the stage `state.archived` has consumed, and the dropped groups.
--
-- Each entry of the log is "outcome rows bytes" and a stretch as reading.lua lists it. It keeps the cells that it
-- names, and they count against max_bytes. Entries are numbered, and `state.archive_from` is the number of the first.

local Cells = require('table.cells')
local Marks = require('delivery.marks')
local Reading = require('table.reading')
local Rows = require('table.rows')
local M = ...

M.LOG = OBJECT .. 'unarchived'

local function append(outcome, rows, bytes, stretch)
  call('RPUSH', M.LOG, string.format('%s %d %d', outcome, rows, bytes) .. stretch)
  Cells.release(stretch, -1)
  count('unarchived', rows)
  count('bytes', bytes)
end

function M.note_consumed(span)
  local stretch = Reading.list_stretch({}, span, span.first, span.rows, nil, state.archived)
  local shared = Rows.bytes_of(span.group) * span.rows / span.group.living
  append('consumed', span.rows, Rows.bytes_of(span) + math.ceil(shared), table.concat(stretch))
  Marks.spend_on(span.rows / 2)
end

-- Rows that only wait for a commit have been trained on. A duplicate was archived, if at all, from an earlier server.
function M.note_dropped(spans, ids, outcome)
  local is_noted = outcome == 'dropped_duplicate'
  for i, text in ipairs(in_pieces('HMGET', Marks.MARKS, ids)) do
    local mark = Marks.parse_marks(text)[state.archived]
    if mark == Marks.KEPT then
      M.note_consumed(spans[i])
    elseif not mark and not is_noted then
      append(outcome, 1, 0, Reading.head_of(spans[i], spans[i].first, 1, state.archived))
      is_noted = true
    end
  end
end

-- Frees the entries before the number `written`.
function M.free_until(written)
  local entries = math.min(written - recall('archive_from'), PAGE)
  for _, entry in ipairs(entries > 0 and call('LPOP', M.LOG, entries) or {}) do
    local rows, bytes = string.match(entry, '^%S+ (%d+) (%d+)')
    Cells.release(entry)
    count('unarchived', -rows)
    count('bytes', -bytes)
    remember('archive_from', recall('archive_from') + 1)
  end
end

-- The first entries, up to about so many rows and bytes.
function M.first_entries(most_rows, most_bytes)
  local entries, rows, bytes = {}, 0, 0
  while rows < most_rows and bytes < most_bytes do
    local entry = call('LINDEX', M.LOG, #entries)
    if not entry then break end
    local its_rows, its_bytes = string.match(entry, '^%S+ (%d+) (%d+)')
    entries[#entries + 1], rows, bytes = entry, rows + math.max(its_rows + 0, #entry / 400), bytes + its_bytes
  end
  return entries
end

-- The caller frees all cells.
function M.clear()
  if counter('unarchived') == 0 then return end
  remember('archive_from', recall('archive_from') + call('LLEN', M.LOG))
  call('UNLINK', M.LOG)
  count('unarchived', -counter('unarchived'))
end
