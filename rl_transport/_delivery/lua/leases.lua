-- Items that have been handed to readers. A holder is a seat, or a place in a team.

-- lease -> "group team holders ids". It ends when each of its holders has acknowledged it.
local LEASES = OBJECT .. 'leases'
local WAKE_AT = OBJECT .. 'wake_at' -- group -> how many waiting items would end a reader's wait
local function holds(holder) return OBJECT .. 'holds:' .. holder end
-- What a named team has been given and has not committed: id -> the step.
local function uncommitted(team) return OBJECT .. 'uncommitted:' .. team end

local grown = {} -- groups that have more waiting than before

local function split(text)
  local list = {}
  for word in string.gmatch(text, '[^ ,]+') do list[#list + 1] = word end
  return list
end

local function count_leased(group, team, amount)
  count('in_flight', amount)
  if is_named(team) then return end
  remember('leased ' .. group, recall('leased ' .. group) + amount)
  if state.finished and recall('leased ' .. group) == 0 then wake('data') end
end

local function grant(group, team, holders, ids)
  remember('lease', recall('lease') + 1)
  local name = team and team.name or ':'
  call('HSET', LEASES, state.lease,
    group .. ' ' .. name .. ' ' .. table.concat(holders, ',') .. ' ' .. table.concat(ids, ' '))
  for _, holder in ipairs(holders) do call('SADD', holds(holder), state.lease) end
  count_leased(group, name, #ids)
  if is_named(name) then
    local scored = {}
    for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = team.step, id end
    in_pieces('ZADD', uncommitted(name), scored)
    call('SADD', OBJECT .. 'named_teams', name)
  end
  return state.lease
end

local function lease_of(number)
  local group, team, holders, ids = string.match(call('HGET', LEASES, number) or '', '^(%S+) (%S+) (%S+) (.*)$')
  return group and {number = number, group = group, team = team, holders = split(holders), ids = split(ids)}
end

-- Returns the items that are still the lease's to settle.
local function end_lease(lease)
  call('HDEL', LEASES, lease.number)
  for _, holder in ipairs(lease.holders) do call('SREM', holds(holder), lease.number) end
  count_leased(lease.group, lease.team, -#lease.ids)
  local ids = lease.ids
  if is_named(lease.team) then
    ids = {}
    for i, step in ipairs(in_pieces('ZMSCORE', uncommitted(lease.team), lease.ids)) do
      if step then ids[#ids + 1] = lease.ids[i] end
    end
  end
  return unsettled(lease.group, ids)
end

-- If they have `failed`, the delivery counts as an attempt.
local function give_back(lease, failed)
  local ids = end_lease(lease)
  if is_named(lease.team) then in_pieces('ZREM', uncommitted(lease.team), lease.ids) end
  stock.offer(lease.group, ids, failed)
  grown[lease.group] = true
end

local function acknowledge(lease, holder)
  local others = {}
  for _, each in ipairs(lease.holders) do
    if each ~= holder then others[#others + 1] = each end
  end
  if #others > 0 then
    call('SREM', holds(holder), lease.number)
    return call('HSET', LEASES, lease.number, table.concat(
      {lease.group, lease.team, table.concat(others, ','), table.concat(lease.ids, ' ')}, ' '))
  end
  local ids = end_lease(lease)
  if stock.finishing then ids = stock.finishing(lease, ids) end
  if is_named(lease.team) then return mark(lease.group, ids, KEPT) end
  stock.close(lease.group, ids, true)
  mark(lease.group, ids, 'consumed')
end

void_leases = function(holder, failed)
  for _, number in ipairs(call('SMEMBERS', holds(holder))) do
    local lease = lease_of(number)
    if lease then give_back(lease, failed) end
  end
  call('DEL', holds(holder))
end

-- What a named team had trained on but not committed is in no checkpoint that anybody knows of.
void_team = function(team)
  if call('SREM', OBJECT .. 'named_teams', team) == 0 then return end
  local group = string.match(team, ':(.*)$')
  local ids = unsettled(group, call('ZRANGE', uncommitted(team), 0, -1))
  call('UNLINK', uncommitted(team))
  mark(group, ids, nil)
  stock.offer(group, ids, false)
  grown[group] = true
end

-- Forgets the leases of one group, or of all, without giving their items back.
local function forget_leases(group)
  for _, number in ipairs(call('HKEYS', LEASES)) do
    local lease = lease_of(number)
    if not group or lease.group == group then end_lease(lease) end
  end
  for _, team in ipairs(call('SMEMBERS', OBJECT .. 'named_teams')) do
    if not group or string.match(team, ':(.*)$') == group then call('UNLINK', uncommitted(team)) end
  end
end

-- The part of clearing an object that is not about its own keys.
local function clear_all()
  forget_leases()
  count('dropped_discarded', counter('items'))
  for _, name in ipairs({'items', 'bytes', 'kept_bytes', 'dead_letter_bytes'}) do count(name, -counter(name)) end
  call('UNLINK', MARKS, RESTING)
  free_all()
  reopen()
  wake('data')
end

local function reader_left(id, seat)
  void_leases(id, true)
  leave_teams(id, seat)
end

hooks.prepare = load_state

function hooks.conclude()
  for group in pairs(grown) do
    local wanted = tonumber(call('HGET', WAKE_AT, group) or '')
    if wanted and (state.finished or stock.ready(group) >= wanted) then
      call('HDEL', WAKE_AT, group)
      wake('data:' .. group)
    end
  end
  grown = {}
  if (counts.items or 0) < 0 or (counts.bytes or 0) < 0
    or ((counts.in_flight or 0) > 0 and limit('max_waiting')) then make_room(stock.item_limit) end
end

-- What take.lua adds to its reply.
local function take_details(words)
  local status, number = string.match(words, '^(%S+) (%S+)')
  if status == 'workers_failed' then return latest_failures(0) end
  local lease = status == 'ok' and lease_of(number)
  return lease and stock.deliver(lease.group, lease.ids) or {}
end
