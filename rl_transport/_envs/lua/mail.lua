-- Messages between one pool and the servers of its environments. A server's mailbox is named after
-- its seat; the pool's is called "pool".

local STATE = OBJECT .. 'state'
-- environment -> "<its server's seat> <tag>", and once that has ended " <when> <how, and traceback>"
local ROSTER = OBJECT .. 'roster'
-- A list of "serial size payload ticket record".
local function mailbox(owner) return OBJECT .. 'mail:' .. owner end

-- Frees the messages up to a serial. Returns the later ones.
local function sort_mail(owner, serial, outcome)
  local later = {}
  local messages = call('LRANGE', mailbox(owner), 0, -1)
  for _, message in ipairs(messages) do
    local number, size, payload = string.match(message, '^(%d+) (%d+) (%S+) ')
    if tonumber(number) > serial then
      later[#later + 1] = message
    else
      free(payload)
      count('items', -1)
      count('bytes', -tonumber(size))
      count(outcome, 1)
    end
  end
  if #later < #messages then call('LTRIM', mailbox(owner), #messages - #later, -1) end
  return later
end

local function roster_changed()
  call('HINCRBY', STATE, 'roster', 1)
  wake('mail:pool')
end

local function is_open(seat) return call('HGET', PREFIX .. 'seat:' .. seat, 'state') == 'open' end

function hooks.on_left(id, seat)
  if seat.role == 'pool' then
    if seat.state == 'closed' and call('HGET', STATE, 'pool') == id then
      sort_mail('pool', math.huge, 'dropped_discarded')
      call('HSET', STATE, 'finished_at', seat.ended, 'pool', '')
      call('UNLINK', ROSTER) -- its servers are about to end, so the next pool must not count on them
    end
    return false
  end
  sort_mail(id, math.huge, 'dropped_discarded')
  local entry = id .. ' ' .. seat.tag
  for env in string.gmatch(seat.ids, '%d+') do
    if call('HGET', ROSTER, env) == entry then
      call('HSET', ROSTER, env, entry .. ' ' .. seat.ended .. ' ' .. seat.state .. '\n' .. seat.error)
    end
  end
  roster_changed()
  return false
end

-- The servers that have a request, each with the time at which it was sent.
function hooks.waits()
  local waits = {}
  for _, seat in ipairs(call('SMEMBERS', OBJECT .. 'seats')) do
    local sent = string.match(call('LINDEX', mailbox(seat), 0) or '', '^%d+')
    if sent then waits[#waits + 1] = {'for', 'reply', 'since', sent, 'ids', call('HGET', PREFIX .. 'seat:' .. seat, 'ids')} end
  end
  return waits
end

-- A newcomer takes over at once. One that was taken for dead comes back only if nobody has.
function hooks.on_open(seat, previous)
  local holders = {}
  if seat.role == 'pool' then holders[1] = call('HGET', STATE, 'pool') or nil end
  for env in string.gmatch(seat.ids or '', '%d+') do
    holders[#holders + 1] = string.match(call('HGET', ROSTER, env) or '', '^%S+')
  end
  for _, holder in ipairs(holders) do
    if previous ~= '' and is_open(holder) then return {'unseated'} end
  end
  for _, holder in ipairs(holders) do
    if is_open(holder) and end_seat(holder, 'displaced', '', now()) then review() end
  end
  if seat.role == 'pool' then
    if previous == '' then sort_mail('pool', math.huge, 'dropped_discarded') end
    call('HSET', STATE, 'pool', ME)
  else
    for env in string.gmatch(seat.ids, '%d+') do call('HSET', ROSTER, env, ME .. ' ' .. seat.tag) end
    roster_changed()
  end
end
