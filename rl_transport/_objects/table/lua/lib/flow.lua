-- How long rows wait for each stage, and how long they spend in it. Times are in milliseconds, which fit into JSON.
--
-- A span's `times` has, for each stage, {since} while it is waiting and {since, waited} while it is leased.
-- The state's field "flow STAGE" has "noted taken waited completed worked": the rows that the stage has taken and their
-- summed waits, and the rows that it has completed and their summed times in the lease that did so. About once a
-- minute, these totals are copied to "earlier STAGE", which keeps the last two copies. `noted` says when that was.

local M = ...

local WINDOW = 60000
local TOTALS = '(%d+) (%d+) (%d+) (%d+) (%d+)'

local milliseconds
function M.clock()
  milliseconds = milliseconds or math.floor(server_time() / 1000)
  return milliseconds
end

local added = {} -- stage -> what this script adds to its four totals

local function add(stage, at, rows, time)
  local sums = added[stage] or {0, 0, 0, 0}
  added[stage], sums[at], sums[at + 1] = sums, sums[at] + rows, sums[at + 1] + rows * time
end

-- `status` is as in rows.lua. A span of format 1 or 2 has no times.
function M.note_status(span, stage, status)
  local times = span.times or {}
  local before = times[stage]
  local elapsed = before and math.max(0, M.clock() - before[1]) or 0
  if status == 'l' then add(stage, 1, span.rows, elapsed) end
  if status == 'd' and before and before[2] then add(stage, 3, span.rows, elapsed) end
  span.times, times[stage] = times, status == 'w' and {M.clock()} or status == 'l' and {M.clock(), elapsed} or nil
end

function M.waited(span, stage) return span.times and span.times[stage] and span.times[stage][2] end

function M.totals(stage) return string.match(state['flow ' .. stage] or '0 0 0 0 0', TOTALS) end

-- Returns the new totals, for `remember_all`.
function M.changes_to_state()
  local changes = {}
  for stage, sums in pairs(added) do
    local noted, taken, waited, completed, worked = M.totals(stage)
    if M.clock() - noted >= WINDOW then
      noted = M.clock()
      local copy = string.format('%d %s %s %s %s', noted, taken, waited, completed, worked)
      remember('earlier ' .. stage, (string.match(state['earlier ' .. stage] or '', ',(.*)') or copy) .. ',' .. copy)
    end
    added[stage] = nil
    changes[#changes + 1], changes[#changes + 2] = 'flow ' .. stage,
      string.format('%d %d %d %d %d', noted, taken + sums[1], waited + sums[2], completed + sums[3], worked + sums[4])
  end
  return changes
end

-- For status: the stage, the time since the older copy, and by how much each total has grown in that time.
function M.recent(stage)
  local earlier, totals = {string.match(state['earlier ' .. stage] or '', TOTALS)}, {M.totals(stage)}
  if #earlier == 0 then return end
  local recent = {stage, int(math.max(1, M.clock() - earlier[1]))}
  for i = 2, 5 do recent[i + 1] = int(totals[i] - earlier[i]) end
  return recent
end
