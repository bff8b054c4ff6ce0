-- Handing a publisher the next number to play.

local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Seats = require('run.seats')
local M = ...

local SEAT = PREFIX .. 'seat:' .. ME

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

function M.stop_playing() call('HDEL', SEAT, 'playing') end

-- Notes in the caller's seat the number that it now plays, or else that it waits. `...` are more fields for the seat.
local function note_claim(number, ...)
  if number then return call('HSET', SEAT, 'playing', number, 'round', Current.round, ...) end
  M.stop_playing()
  Seats.note_wait('request', ...)
end

-- The reply to a claim.
function M.hand_out(number, attempt)
  if not number then
    note_claim()
    return {'nothing'}
  end
  note_claim(number, 'began', int(now()))
  return {'number', number, attempt, Current.numbering()}
end

-- The caller has stored so many episodes up to `last`. For status, its seat keeps a moving average of their times.
-- If it `claims`, returns its next number and the attempt. After -1, for none, it waits without asking again.
function M.note_stored(last, episodes, claims)
  local before, began = call('HMGET', SEAT, 'began', 'usual'), int(now())
  local took = math.max(0, now() - (before[1] or args.opened)) / episodes
  local usual = int((3 * (before[2] or took) + took) / 4)
  if not claims then
    call('HSET', SEAT, 'last', last, 'began', began, 'usual', usual)
    return
  end
  local number, attempt = M.claim_lowest()
  note_claim(number, 'last', last, 'began', began, 'usual', usual)
  return number or '-1', attempt or '0'
end
