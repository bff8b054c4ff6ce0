-- Handing a publisher the next number to play.

local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Seats = require('run.seats')
local M = ...

-- Claims the lowest number that the caller's worker may play, and returns it with its attempt. It may name up to `most`
-- numbers that it is still `busy` with, or that it has just `passed` over. Those come last, or a worker that skips a
-- number would be handed it again and again, and never get to the others.
function M.claim_lowest(busy, passed, most)
  local best
  for is_own = 1, 0, -1 do
    local pool = is_own == 1 and args.worker or Demand.ANYONE
    local numbers = call('ZRANGEBYSCORE', Demand.WANTED, pool, pool, 'LIMIT', '0', most and most + 1 or '1')
    if is_own == 0 and numbers[1] and call('ZSCORE', Demand.VACANT, args.worker) then break end
    for i = 1, #numbers do
      local number, is_passed, is_best_passed = numbers[i], passed and passed[numbers[i]], passed and passed[best]
      if not (busy and busy[number]) and (not best or (is_best_passed and not is_passed)
        or (is_best_passed == is_passed and number + 0 < best + 0)) then best = number end
    end
  end
  if not best then return end
  call('ZADD', Demand.WANTED, Demand.claimed_by(args.worker), best)
  return best, state.has_failures and Demand.failures_of(best) + 1 or 1
end

-- After a store. Returns -1 if there is nothing to play, and the caller then waits without asking again.
function M.claim_next()
  local seat, number, attempt = PREFIX .. 'seat:' .. ME, M.claim_lowest()
  if number then
    call('HSET', seat, 'playing', number, 'round', Current.round)
    return number, attempt
  end
  call('HDEL', seat, 'playing')
  Seats.note_wait('request')
  return -1, 0
end

-- For status: the caller has stored so many episodes up to `last`. Its seat keeps a moving average of their times.
function M.note_progress(last, episodes)
  local seat = PREFIX .. 'seat:' .. ME
  local before = call('HMGET', seat, 'began', 'usual')
  local took = math.max(0, now() - (before[1] or args.opened)) / episodes
  call('HSET', seat, 'last', last, 'began', int(now()), 'usual', int((3 * (before[2] or took) + took) / 4))
end
