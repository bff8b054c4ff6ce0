-- The present round, agents and number of workers of a set of episodes. Episode numbers are passed padded to 15 digits,
-- so that they sort as text.

local M = ...

M.round = state.round or '0' -- how many restarts there have been
M.needed = split(state.needed) -- the agents whose parts make an episode whole
M.num_workers = limit('num_workers')

-- A label that changes with a restart or a new num_workers. Numbers that were handed out under another label are void.
function M.numbering() return M.round .. '/' .. int(M.num_workers or 0) end

-- Wakes one worker, or all of them, when the script ends. Each topic is woken once, however often it is announced.
local announcements = {}
local function wake_workers()
  for topic in pairs(announcements) do wake(topic) end
  announcements = {}
end

function M.announce(worker)
  at_end.wake_ups = wake_workers
  announcements[worker and tonumber(worker) >= 0 and 'requests:' .. int(tonumber(worker)) or 'requests'] = true
end
