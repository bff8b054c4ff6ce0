-- A log of which spans have changed, so that a survey need not read them all again. It is kept from a table's first
-- survey on. A reader whose last survey is older than the latest dropping of the log must start from the beginning.

local Rows = require('table.rows')
local M = ...

M.REVISED = OBJECT .. 'revised' -- span -> the revision of its latest change, or of its removal

local function note_revision(revision)
  remember('revision', revision)
  if state.watching then wake('revised') end
  remember('watching', nil)
end

function M.drop_revisions()
  if not state.revision then return end
  call('UNLINK', M.REVISED)
  note_revision(recall('revision') + 1)
  remember('removal', recall('revision'))
end

function M.note_changed_spans()
  local revision, scored = int(recall('revision') + 1), {}
  for entry in pairs(Rows.changed) do
    if entry.rows then scored[#scored + 1], scored[#scored + 2] = revision, entry.id end
  end
  in_pieces('ZADD', M.REVISED, scored)
  note_revision(revision)
  if call('ZCARD', M.REVISED) > 2 * counter('items') + 10000 then M.drop_revisions() end -- mostly removed spans
end
