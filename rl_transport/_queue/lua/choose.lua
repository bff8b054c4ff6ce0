-- Which items a read gets, and pacing. The trainer is the group that reads with a version. It
-- takes `per_version` items at each, and an item of version w must be taken by w + max_lag.

local RESERVED = OBJECT .. 'reserved' -- "seat slot" -> the version that is being played

local function outstanding(version)
  local reserved = call('ZCOUNT', RESERVED, '-inf', version)
  return call('ZCOUNT', DUE, '-inf', version) + reserved, reserved
end

-- How many more items the trainer takes before those of `version` are too late.
local function capacity(version, current)
  local used = current == tonumber(state.version or '') and recall('used') or 0
  return (version + limit('max_lag') - current + 1) * limit('per_version') - used
end

-- Whether taking these now would leave no place in time for a rollout that is still being played.
local function crowds_out_slow_one(ids, current)
  local oldest = tonumber(call('ZRANGE', RESERVED, 0, 0, 'WITHSCORES')[2] or '')
  for version = math.max(oldest or current, current - limit('max_lag') - 1), current - 1 do
    local due, reserved = outstanding(int(version))
    local later = 0
    for _, id in ipairs(ids) do later = later + ((version_of(id) or math.huge) > version and 1 or 0) end
    if reserved > 0 and later > 0 and due + later > capacity(version, current) then return true end
  end
end

-- The most urgent first, and then those that have no version.
local function most_urgent(group, most)
  local ids, chosen = {}, {}
  for _, padded in ipairs(call('ZRANGE', DUE, 0, most - 1)) do
    local id = int(tonumber(padded))
    if pending(group, id) ~= 'waiting' then
      call('ZREM', DUE, padded)
      return nil
    end
    ids[#ids + 1], chosen[id] = id, true
  end
  for _, id in ipairs(#ids < most and oldest_waiting(group, most) or {}) do
    if #ids < most and not chosen[id] then ids[#ids + 1] = id end
  end
  return ids
end

local function follow_trainer(group, version)
  remember('trainer', group)
  local has_moved = tonumber(state.version or '') ~= version
  if not has_moved and tonumber(state.newest or version) <= version then return end
  remember('version', version)
  if has_moved then remember('used', 0) end
  remember('newest', nil)
  wake('pace')
end

-- The next `most` items, with the stale ones before them dropped. Nil if that takes another call.
local function fresh_candidates(group, most, min_version, paced)
  for _ = 1, math.ceil(5000 / most) do
    local ids, stale = (paced and most_urgent or oldest_waiting)(group, most), {}
    for _, id in ipairs(min_version and ids or {}) do
      if (version_of(id) or min_version) < min_version then stale[#stale + 1] = id end
    end
    if ids and #stale == 0 then return ids end
    drop(group, stale, 'dropped_stale')
    if paced then wake('pace') end
  end
end

local function deal(ids, ranks)
  if ranks == 1 then return {ids} end
  local shares, each = {}, #ids / ranks
  for rank = 1, ranks do
    shares[rank] = {}
    for i = 1, each do shares[rank][i] = ids[(rank - 1) * each + i] end
  end
  return shares
end

-- After REST: the trainer's version, and the lowest version that it accepts.
function stock.choose(group, wish)
  add_group(group)
  local version, min_version = tonumber(ARGV[REST]), tonumber(ARGV[REST + 1])
  local paced, ids = version and is_paced(), nil
  if paced then follow_trainer(group, version) end
  if paced or min_version then
    ids = fresh_candidates(group, wish.most * wish.ranks, min_version, paced)
    if not ids then return nil, 'again' end
  end
  local each = math.min(wish.most, math.floor((ids and #ids or stock.ready(group)) / wish.ranks))
  if each < (wish.closing and 1 or wish.least) then
    local need = wish.least * wish.ranks
    if paced and not wish.closing and need > math.max(capacity(version, version), (outstanding('+inf'))) then
      return nil, 'overdrawn'
    end
    return nil
  end
  local total = each * wish.ranks
  ids = ids or (total > 0 and set_aside(group, total)) or {}
  for i = #ids, total + 1, -1 do ids[i] = nil end
  if paced and not wish.closing and crowds_out_slow_one(ids, version) then
    return wish.least == 0 and deal({}, wish.ranks) or nil
  end

  for _, id in ipairs(ids) do assign(group, id, 'leased', attempts[id]) end
  if #ids < total then pull(group, 'leased', total - #ids, ids) end
  add_waiting(group, -total)
  if state.trainer == group then
    for _, id in ipairs(ids) do call('ZREM', DUE, pad(id)) end
    remember('used', recall('used') + total)
  end
  if #ids < total then -- entries have been deleted from outside
    remember('waiting ' .. group, 0)
    stock.offer(group, ids, false)
    return nil, 'again'
  end
  return deal(ids, wish.ranks)
end

local function cancel(reservation)
  if call('ZREM', RESERVED, reservation) == 0 then return end
  wake('pace')
  wake('data')
end

function hooks.conflict(value)
  return (not value('max_lag')) ~= (not value('per_version')) and 'pacing needs both max_lag and per_version'
end

function hooks.on_open(seat, previous, forked)
  load_state()
  if previous == '' then
    for _, group in ipairs(split(seat.groups or '')) do add_group(group) end
  elseif not forked and tonumber(seat.producing or 0) > 0 then
    set_producers(ME, tonumber(seat.producing))
  end
end

function hooks.on_left(id, seat)
  reader_left(id, seat)
  writer_left(id, seat)
  for _, reservation in ipairs(seat.reserves and call('ZRANGE', RESERVED, 0, -1) or {}) do
    if string.match(reservation, '^%S+') == id then cancel(reservation) end
  end
end

function hooks.depth()
  local depth = #stock.groups() == 0 and counter('items') or 0
  for _, group in ipairs(stock.groups()) do depth = math.max(depth, stock.ready(group)) end
  return depth
end

function hooks.stats()
  local stats, oldest = supply_stats(), nil
  stats.depth, stats.groups = hooks.depth(), #stock.groups()
  for _, group in ipairs(stock.groups()) do
    stats['waiting:' .. group] = stock.ready(group)
    local id = stock.ready(group) > 0 and oldest_waiting(group, 1)[1]
    if id and (not oldest or tonumber(id) < tonumber(oldest)) then oldest = id end
  end
  if #stock.groups() == 0 and stats.depth > 0 then
    oldest = id_of(call('XRANGE', STREAM, '-', '+', 'COUNT', 1)[1][1])
  end
  stats.oldest_age_us = oldest and math.max(0, now() - tonumber((select(4, facts_of(oldest))))) or 0
  stats.in_flight, stats.kept_bytes = counter('in_flight'), counter('kept_bytes')
  stats.dead_letters, stats.reserved = call('ZCARD', DEAD_LETTERS), call('ZCARD', RESERVED)
  stats.producers, stats.version = recall('inside'), tonumber(state.version or '')
  return stats
end
