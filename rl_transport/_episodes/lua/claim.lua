-- Gives back what a publisher has moved on from, and hands it the next number to play, if `takes`.
-- The first `done` numbers after REST are those it has moved on from; it is playing the others.
-- number <number> <attempt> <numbering> | nothing | finished

local passed, busy = {}, {}
for i, number in ipairs(rest()) do
  if i <= done then
    give_back(number, worker, agent)
    passed[number] = true
  else
    busy[number] = true
  end
end
if takes == 0 then return {'nothing'} end
local seat = PREFIX .. 'seat:' .. ME
call('HDEL', seat, 'playing')
if is_finished(opened) then return {'finished'} end
call('SADD', HELPERS, worker .. ' ' .. agent)

local function hand_out(number)
  call('HSET', seat, 'playing', number, 'round', state.round, 'began', int(now()))
  local failures = string.match(call('HGET', FAILURES, number) or '0', '^%d+')
  return {'number', number, failures + 1, numbering()}
end

-- A claim is the worker's, so its other agents follow the one that made it.
if #state.needed > 1 then
  for _, number in ipairs(wanted_with(claimed_by(worker))) do
    if not busy[number] and not part_of(stored_parts(number), worker, agent) then
      return hand_out(number)
    end
  end
end

-- The lowest, except that a number just given back must not keep the worker from the others.
local best
for _, pool in ipairs({worker, not is_vacant(tonumber(worker)) and ANYONE or nil}) do
  for _, number in ipairs(call('ZRANGEBYSCORE', WANTED, pool, pool, 'LIMIT', 0, done + #ARGV - REST + 2)) do
    if not busy[number] and (not best or (passed[best] and not passed[number])
      or (passed[best] == passed[number] and tonumber(number) < tonumber(best))) then
      best = number
    end
  end
end
if not best then
  note_wait('request')
  return {'nothing'}
end
call('ZADD', WANTED, claimed_by(worker), best)
if #state.needed > 1 then
  remove_parts(best, worker, true, 'dropped_discarded') -- left from an earlier try
  announce(worker)
end
return hand_out(best)
