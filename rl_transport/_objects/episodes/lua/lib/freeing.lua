-- Freeing numbers, whether they are stored or not.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local M = ...

-- For episodes of one part each. `lengths` is as `Index.between` gives it.
local function remove_sole_parts(numbers, parts, lengths, outcome)
  local singles = {}
  for i = 1, #numbers do
    if not lengths[i] then singles[#singles + 1] = numbers[i] end
  end
  Parts.remove(numbers, parts, outcome, lengths)
  in_pieces('HDEL', Index.SINGLES, singles)
end

-- Frees a number that has parts of several agents or workers.
local function remove_several_parts(number, parts, outcome)
  local winner = Parts.whole(parts)
  for _, part in ipairs(parts) do
    local won = winner and winner[1].worker == part.worker
    Parts.remove({number}, {part}, won and outcome or 'dropped_discarded')
    if not won or #parts > 1 then call('SREM', Parts.unfinished(part.worker), number) end
  end
end

local function free_each(numbers, outcome)
  local stored, sole, sole_parts = {}, {}, {}
  spend(#numbers * math.max(1, #Current.needed))
  for i, listed in ipairs(Index.listed(numbers)) do
    local part = listed and Parts.sole_part(listed)
    if part then
      sole[#sole + 1], sole_parts[#sole + 1] = numbers[i], part
    elseif listed then
      stored[#stored + 1] = numbers[i]
      remove_several_parts(numbers[i], Parts.parts_of(listed), outcome)
    end
  end
  remove_sole_parts(sole, sole_parts, {}, outcome)
  in_pieces('HDEL', Index.SINGLES, stored)
  Ranges.mark_all_freed(numbers)
  Demand.unwant(numbers)
end

-- Frees the numbers from `first` to `last` by the range, if that is possible. Otherwise it does nothing.
function M.free_between(first, last, outcome)
  local numbers, parts, lengths = Parts.sole_parts_between(first, last)
  if not numbers then return false end
  spend(last - first + 1)
  remove_sole_parts(numbers, parts, lengths, outcome)
  Ranges.mark_freed(first, last)
  if call('EXISTS', Demand.WANTED) == 1 then Demand.unwant(Index.numbers(first, last, 1)) end
  return true
end

function M.wake_waiters()
  Budget.make_room()
  if state.short then wake('data') end -- another fetch may be waiting for one of the numbers
end

-- Frees the numbers from the job's `first` to its `last`, or else those of its input, which ascend.
function M.free_step(job)
  local is_last
  if job.first then
    local first = tonumber(job.first)
    local last = math.min(tonumber(job.last), first + Demand.numbers_in_a_page() - 1)
    if not M.free_between(first, last, job.outcome) then free_each(Index.numbers(first, last, 1), job.outcome) end
    job.first, is_last = int(last + 1), int(last) == job.last
  else
    local numbers
    numbers, is_last = Jobs.next_input(job, Demand.numbers_in_a_page())
    free_each(numbers, job.outcome)
  end
  if not is_last then return spend(PAGE) end
  M.wake_waiters()
  return {'ok'}
end
