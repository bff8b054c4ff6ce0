-- A log of which rows have changed, so that a survey need not read them all again. It is kept from a table's first
-- survey on. A reader whose last survey is older than the latest dropping of the log must start from the beginning.

local Rows = require('table.rows')
local M = ...

M.REVISED = OBJECT .. 'revised' -- row -> the revision of its latest change, or of its removal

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

function M.note_changed_rows()
  local revision, scored = int(recall('revision') + 1), {}
  for id in pairs(Rows.changed) do
    local shares = Rows.loaded[id] and not tonumber(id) and next(Rows.loaded[id].cells)
    for _, row in ipairs(tonumber(id) and {id} or shares and Rows.rows_of(id) or {}) do
      scored[#scored + 1], scored[#scored + 2] = revision, row
    end
  end
  in_pieces('ZADD', M.REVISED, scored)
  note_revision(revision)
  if call('ZCARD', M.REVISED) > 2 * counter('items') + 10000 then M.drop_revisions() end -- mostly removed rows
end
