-- Paces samples and inserts against each other. It reads the settings that both buffers share (see buffers.py).

local Budget = require('delivery.budget')
local Hooks = require('kind.hooks')
local M = ...

local function least() return Hooks.least_stored() end

-- Returns how many samples the inserts beyond the buffer's minimum still call for, the rate, and the slack by which
-- that balance may differ from 0. All three are nil without a limiter.
function M.owed()
  local rate = limit('samples_per_insert')
  local exact = rate and string.format('%.17g', rate)
  if state.rate ~= exact then -- a new rate starts with a balance of 0
    remember('rate', exact)
    remember('samples', nil)
    remember('inserts', math.min(recall('inserts'), least()))
  end
  return rate and (recall('inserts') - least()) * rate - recall('samples'), rate,
    rate and (limit('slack') or math.max(rate, 1, rate * least() / 10))
end

-- How many more items may be added now. If a sample is waiting, for `wanted` items of which `distinct` must differ, as
-- many are allowed as it needs. Otherwise the reader and the writers could wait for each other.
function M.inserts_allowed(items)
  local balance, rate, slack = M.owed()
  if not balance then return math.huge end
  local for_sample = state.wanted and math.ceil((recall('wanted') - slack - balance) / rate) or 0
  return math.max(math.floor((slack - balance) / rate), for_sample,
    math.max(least(), recall('distinct')) - items)
end

-- Restored items count towards the buffer's minimum, but call for no samples: they had theirs before they were saved.
function M.note_inserts(number, are_restored)
  local is_free = are_restored and M.owed()
  local before = recall('inserts')
  remember('inserts', is_free and math.max(before, math.min(before + number, least())) or before + number)
  if are_restored then remember('restored', recall('restored') + number) end
end

-- For the `conflict` hook.
function M.conflict(value)
  local rate, slack = value('samples_per_insert'), value('slack')
  if rate and slack and slack < math.max(rate, 1) then
    return 'slack is below 1 or samples_per_insert, so both sides could be held up at once'
  end
end

function M.wake_writers()
  if call('EXISTS', Budget.BLOCKED) == 0 then return end
  local allowed = math.min(M.inserts_allowed(counter('items')), 1000)
  local woken = allowed > 0 and call('ZPOPMIN', Budget.BLOCKED, int(allowed)) or {}
  for i = 1, #woken, 2 do wake('room:' .. woken[i]) end
end
