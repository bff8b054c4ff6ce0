-- Freeing numbers, whether they are stored or not.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local M = ...

-- For stretches of which some have parts of several agents or workers, or are not whole.
local function remove_mixed(found, outcome)
  for i, number in ipairs(found.numbers) do
    local parts = Parts.parts_of(found.listed[i])
    local winner = Parts.whole(parts)
    for _, part in ipairs(parts) do
      local won = winner and winner[1].worker == part.worker
      Parts.remove({number}, {part}, won and outcome or 'dropped_discarded', {found.lengths[i]})
      if not won or #parts > 1 then call('SREM', Parts.unfinished(part.worker), pad(number)) end
    end
  end
end

-- `parts` are the sole parts of what was found, if it has such.
local function remove(found, parts, outcome)
  if parts then Parts.remove(found.numbers, parts, outcome, found.lengths) end
  if not parts then remove_mixed(found, outcome) end -- not in common scripts
  Index.remove(found)
end

-- `found` is what the index has from `first` to `last`.
function M.free_between(first, last, found, parts, outcome)
  remove(found, parts, outcome)
  Ranges.mark_freed(first, last)
  if Demand.has_wanted() then Demand.unwant(Index.numbers(first, last, 1)) end
end

function M.wake_waiters()
  Budget.make_room()
  if state.short then wake('data') end -- another fetch may be waiting for one of the numbers
end

-- Frees the numbers from the job's `first` to its `last`, or else those of its input, which ascend.
function M.free_step(job)
  local freed, is_last
  if job.first then
    local first = tonumber(job.first)
    local last = math.min(tonumber(job.last), first + Demand.numbers_in_a_page() - 1)
    local found = Index.between(first, last)
    M.free_between(first, last, found, Parts.sole_parts(found), job.outcome)
    job.first, freed, is_last = int(last + 1), last - first + 1, int(last) == job.last
  else
    local numbers
    numbers, is_last = Jobs.next_input(job, Demand.numbers_in_a_page())
    local found = Index.among(numbers)
    remove(found, Parts.sole_parts(found), job.outcome)
    Ranges.mark_all_freed(numbers)
    Demand.unwant(numbers)
    freed = #numbers
  end
  spend(freed * math.max(1, #Current.needed))
  if not is_last then return end
  M.wake_waiters()
  return {'ok'}
end
