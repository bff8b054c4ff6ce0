-- Which rows have changed when, kept from a table's first survey on. Whoever has looked since the
-- latest removal of a row needs only the rows that are revised after that look.

local REVISED = OBJECT .. 'revised' -- row -> the revision of its latest change

local conclude_rows = hooks.conclude
function hooks.conclude()
  if state and state.revision then
    local revision, scored, removed = recall('revision') + 1, {}, (counts.items or 0) < 0
    for id in pairs(changed) do
      removed = removed or not loaded[id]
      local shares = loaded[id] and not tonumber(id) and next(loaded[id].cells)
      for _, row in ipairs(tonumber(id) and {id} or shares and rows_of(id) or {}) do
        scored[#scored + 1], scored[#scored + 2] = int(revision), row
      end
    end
    if removed then
      call('UNLINK', REVISED)
      remember('removal', revision)
    else
      in_pieces('ZADD', REVISED, scored)
    end
    if removed or #scored > 0 then
      remember('revision', revision)
      if state.watching then wake('revised') end
      remember('watching', nil)
    end
  end
  conclude_rows()
end
