-- Telling an item that kills its readers from items whose readers were pre-empted.
--
-- A reader that dies or is interrupted does not say why. Items that this has happened to twice become suspects: they
-- still count as waiting, but reads pass them over while there are others. Each acknowledgement shows that readers can
-- get through a batch, and puts one suspect on trial, so that it comes alone among other items. Only an item that fails
-- on trial is held to max_attempts. A read that would have to wait takes the suspects together, which proves little,
-- so they get several times as many attempts.

local Groups = require('queue.groups')
local Pacing = require('delivery.pacing')
local M = ...

local ATTEMPTS_WITHOUT_TRIAL = 3 -- times max_attempts

local function suspects(group) return OBJECT .. 'suspects:' .. group end -- id -> its next attempt
local function on_trial(group) return OBJECT .. 'on_trial:' .. group end

function M.number(group) return recall('suspects ' .. group) end
function M.next_up(group) return M.number(group) > 0 and call('ZRANGE', suspects(group), 0, 0)[1] end

local function recount(group)
  local number = call('ZCARD', suspects(group))
  remember('suspects ' .. group, number > 0 and number or nil)
end

-- What becomes of an item whose reader has been cut short at this attempt: 'spent', 'suspect' or 'again'.
function M.verdict(group, id, attempt)
  local most, is_on_trial = limit('max_attempts'), call('SREM', on_trial(group), id) == 1
  if not most then return 'again' end
  if attempt >= (is_on_trial and most or ATTEMPTS_WITHOUT_TRIAL * most) then return 'spent' end
  -- Pacing has promised to hand its items out in time, so it cannot pass any over.
  return attempt >= math.min(2, most) and not (state.trainer == group and Pacing.is_paced()) and 'suspect' or 'again'
end

-- `scored` is each item's next attempt, and then its id.
function M.add(group, scored)
  if #scored == 0 then return end
  in_pieces('ZADD', suspects(group), scored)
  Groups.add_waiting(group, #scored / 2)
  recount(group)
end

-- Lets reads have the suspects that have had the fewest attempts. Returns their ids.
function M.readmit(group, most)
  local scored, ids = call('ZPOPMIN', suspects(group), most), {}
  for i = 1, #scored, 2 do ids[#ids + 1] = scored[i] end
  Groups.add_waiting(group, -#ids)
  Groups.wait_again(group, ids)
  recount(group)
  return ids
end

function M.put_one_on_trial(group)
  if M.number(group) > 0 then in_pieces('SADD', on_trial(group), M.readmit(group, 1)) end
end

-- These items are no longer under suspicion. Those that were suspects no longer count as waiting.
function M.forget(group, ids)
  in_pieces('SREM', on_trial(group), ids)
  if M.number(group) == 0 or #ids == 0 then return end
  Groups.add_waiting(group, -in_pieces('ZREM', suspects(group), ids))
  recount(group)
end

function M.forget_all(group)
  call('UNLINK', suspects(group), on_trial(group))
  remember('suspects ' .. group, nil)
end
