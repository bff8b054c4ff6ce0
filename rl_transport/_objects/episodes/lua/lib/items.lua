-- Episodes as budget.lua sees them.

local Bundles = require('payload.bundles')
local Current = require('episodes.current')
local Parts = require('episodes.parts')
local M = ...

function M.stored() return counter('items') end
function M.room() return math.huge end
function M.slack() return Bundles.excess_slack() end

-- Fetches go by number. If the workers that are ahead got the room, each fetch would have to wait for the others.
function M.by_urgency(blocked)
  local workers, publishers, order, sorted = {}, {}, {}, {}
  for i = 1, #blocked / 2 do
    workers[i], publishers[i], order[i] = blocked[2 * i - 1], blocked[2 * i - 1] .. ' ' .. (Current.needed[1] or ''), i
  end
  local cursors, named = in_pieces('HMGET', Parts.CURSORS, publishers), in_pieces('ZMSCORE', Parts.NAMED, workers)
  for i = 1, #order do cursors[i] = math.max(cursors[i] or 0, named[i] or 0) end
  table.sort(order, function(a, b) return cursors[a] < cursors[b] end)
  for at, i in ipairs(order) do sorted[2 * at - 1], sorted[2 * at] = blocked[2 * i - 1], blocked[2 * i] end
  return sorted
end
