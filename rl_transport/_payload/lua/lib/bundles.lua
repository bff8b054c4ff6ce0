-- A bundle is what a writer has sent as one: one record, and at most one payload, for one or more items.
--
-- Its `sizes` are one word. For a single item that is its bytes. For several it has the running totals of their bytes,
-- with WIDTH digits each, so that the bytes of any stretch are found without parsing them all. Positions count from 0.

local M = ...

local WIDTH = 7 -- also in entry.py

-- How many items it has, and their bytes.
function M.measure(sizes)
  if #sizes < 2 * WIDTH then return 1, tonumber(sizes) end
  return #sizes / WIDTH, tonumber(string.sub(sizes, -WIDTH))
end

function M.bytes_of(sizes, position, items)
  if #sizes < 2 * WIDTH then return tonumber(sizes) end
  local start, ending = position * WIDTH, (position + items) * WIDTH
  local before = start > 0 and string.sub(sizes, start - WIDTH + 1, start) or 0
  return string.sub(sizes, ending - WIDTH + 1, ending) - before
end

-- A bundle's memory is freed with its last item. Until then, the `bytes` of its other freed items count as `slack`.
function M.slack_from(sizes, bytes, are_last) return are_last and bytes - select(2, M.measure(sizes)) or bytes end

function M.add_slack(change)
  if change ~= 0 then remember('slack', recall('slack') + change) end
end

-- Readers that go through the bundles in order always leave a little, which is let off.
function M.excess_slack() return math.max(0, recall('slack') - 8 * 1048576) end

-- A reader is given its items as picks, one after the other in a flat list. A pick has a bundle's `record`, or false if
-- that is missing, and says that `items` from `position` on have the keys `key`, `key + stride` and so on.
function M.add_pick(picks, record, position, items, key, stride)
  local at = #picks
  picks[at + 1], picks[at + 2], picks[at + 3], picks[at + 4], picks[at + 5] = record, position, items, key, stride
end
