-- Episodes as budget.lua sees them.

local M = ...

function M.stored() return counter('items') end
function M.room() return math.huge end
