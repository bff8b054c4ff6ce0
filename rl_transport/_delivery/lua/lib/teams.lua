-- Readers that go through the same steps: data-parallel ranks, or one named reader. The first to
-- know a step's outcome records it, and the others follow. A team's hash holds its `size`, each
-- "decision <step>", and for each place its "holder", "step" and, once it has left, "away".

local Hooks = require('kind.hooks')
local Launches = require('run.launches')
local Presence = require('run.presence')
local M = ...

function M.team_key(name) return OBJECT .. 'team:' .. name end

-- Where a team has leases, the object's hooks give them back.
local function disband(name)
  local key = M.team_key(name)
  if Hooks.void_team then Hooks.void_team(name, tonumber(call('HGET', key, 'size') or 0)) end
  call('UNLINK', key)
  wake('data')
end

-- The decision for a step that cannot be taken because one of the team has left.
function M.absence(team)
  local fields = {}
  for place = 0, team.size - 1 do fields[place + 1] = 'away ' .. place end
  for i, how in ipairs(in_pieces('HMGET', team.key, fields)) do
    if how then return (how == 'closed' and 'rank_closed ' or 'rank_failed ') .. (i - 1) end
  end
end

local function own_trace() return Launches.trace(ME, hash(PREFIX .. 'seat:' .. ME)) end

-- Whether a newcomer is of a later start than the stored team. Its `witness` is the trace of the first rank that has
-- left or, while none has, of the first that came. A team that an earlier release has stored has none.
local function is_left_over(key)
  local stored, has_left = unpack(call('HMGET', key, 'witness', 'first_left_at'))
  if not stored then return true end
  local witness = cjson.decode(stored)
  if not has_left then -- but it may have been killed, and not been found dead yet
    local is_gone = Presence.is_connected(member_of(witness.seat)) == false
    witness.active = is_gone and Launches.trace(witness.seat, witness).active or math.huge
  end
  return not Launches.were_together(own_trace(), witness)
end

-- `ticket` is "team place size token joined step". If a newcomer finds its place taken, the job has been launched
-- again, so the team starts afresh. Returns the team, or nil and a status: "displaced" if another reader now has the
-- caller's place, or "regrouped" if the team has started afresh without the caller.
function M.enter_team(ticket)
  local name, place, size, token, joined, step = string.match(ticket, '^(%S+) (%d+) (%d+) (%x+) (%d) (%d+)$')
  local key = M.team_key(name)
  local stored = call('HMGET', key, 'holder ' .. place, 'size', 'broken', 'oldest', 'first_left_at')
  if stored[1] ~= token then
    if joined == '1' then return nil, stored[1] and stored[1] ~= '-' and 'displaced' or 'regrouped' end
    if stored[1] or stored[3] or (stored[2] and (stored[2] ~= size or is_left_over(key))) then disband(name) end
    call('HSETNX', key, 'witness', cjson.encode(own_trace()))
    stored[4], stored[5] = unpack(call('HMGET', key, 'oldest', 'first_left_at'))
  end
  call('HSET', key, 'size', size, 'holder ' .. place, token, 'step ' .. place, step, 'seat ' .. place, ME)
  call('HDEL', key, 'away ' .. place)
  call('HSET', PREFIX .. 'seat:' .. ME, 'team ' .. name, place, 'unseen ' .. name .. '/' .. place, '')

  local fields, oldest, slowest = {}, tonumber(stored[4] or 0), tonumber(step)
  for each = 1, tonumber(size) do fields[each] = 'step ' .. (each - 1) end
  for _, at in ipairs(in_pieces('HMGET', key, fields)) do slowest = math.min(slowest, tonumber(at or 0)) end
  slowest = math.min(slowest, oldest + PAGE)
  for passed = oldest, slowest - 1 do call('HDEL', key, 'decision ' .. int(passed)) end
  if slowest > oldest then call('HSET', key, 'oldest', int(slowest)) end
  local team = {name = name, key = key, place = tonumber(place), size = tonumber(size), step = step}
  -- Two starts may overlap. A rank that had left before the caller opened must not end the caller's reading unnoticed.
  if stored[5] and tonumber(own_trace().opened) > tonumber(stored[5]) and not M.decision_of(team)
    and M.absence(team) then
    disband(name)
    return nil, 'regrouped'
  end
  return team
end

function M.decision_of(team) return call('HGET', team.key, 'decision ' .. team.step) end

function M.decide(team, decision)
  call('HSET', team.key, 'decision ' .. team.step, decision)
  if team.size > 1 then wake('data') end
  return decision
end

-- A team's name is "reader:group". The reader is empty unless it is a named reader, whose leases outlive its process.
function M.is_named(name) return string.sub(name, 1, 1) ~= ':' end
function M.group_of(name) return string.match(name, ':(.*)$') end

-- Takes an ended seat out of its teams.
function M.leave_teams(id, seat)
  for field, place in pairs(seat) do
    local name = string.match(field, '^team (.*)$')
    local key = name and M.team_key(name)
    if key and call('HGET', key, 'seat ' .. place) == id then
      call('HSET', key, 'away ' .. place, seat.state)
      if call('HSETNX', key, 'first_left_at', seat.ended) == 1 then
        call('HSET', key, 'witness', cjson.encode(Launches.trace(id, seat)))
      end
      local has_broken = seat.state ~= 'closed' and call('HSETNX', key, 'broken', 1) == 1
      if not M.is_named(name) then
        call('HSET', key, 'holder ' .. place, '-')
        local holder = name .. '/' .. place
        if Hooks.void_leases then Hooks.void_leases(holder, true, tonumber(seat['unseen ' .. holder] or '')) end
        if has_broken and Hooks.void_unclaimed then Hooks.void_unclaimed(name) end
      end
    end
  end
end
