-- Episodes as budget.lua sees them.

local Bundles = require('payload.bundles')
local M = ...

function M.stored() return counter('items') end
function M.room() return math.huge end
function M.slack() return Bundles.excess_slack() end
