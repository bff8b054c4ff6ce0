-- Appends items in order, for as long as the limits let them in. Each entry's extras are its
-- version and its reservation. A paced rollout is let in past the limits: its trainer may be
-- waiting for that very one.
-- <ok | blocked | room | audience | finished | full | too_large> <taken> <pushed out, or the size>

local items, bytes = room('max_items')
local when_full, paced = choice('when_full'), is_paced()
local last, listed, taken, kept, pushed = recall('last'), {}, 0, 0, 0
local time = ' ' .. int(now())

local function register()
  in_pieces('HSET', FACTS, listed)
  for _, group in ipairs(stock.groups()) do
    add_waiting(group, #listed / 2)
    grown[group] = true
  end
  remember('last', last)
  listed = {}
end

local function is_busy(id)
  local marks = marks_of(id)
  for _, group in ipairs(stock.groups()) do
    if marks[group] == KEPT or (not marks[group] and pending(group, id) == 'leased') then return true end
  end
end

-- The oldest waiting items, in order, at least `most` of them. Also returns whether that is all.
local function oldest_of_all(most)
  local lists, horizon = {}, math.huge
  for i, group in ipairs(stock.groups()) do lists[i] = oldest_waiting(group, most) end
  if #lists == 0 then
    lists[1] = {}
    for i, entry in ipairs(call('XRANGE', STREAM, '-', '+', 'COUNT', most)) do lists[1][i] = id_of(entry[1]) end
  end
  for _, list in ipairs(lists) do horizon = math.min(horizon, tonumber(list[most] or horizon)) end
  local ids, seen = {}, {}
  for _, list in ipairs(lists) do
    for _, id in ipairs(list) do
      if not seen[id] and tonumber(id) <= horizon then ids[#ids + 1], seen[id] = id, true end
    end
  end
  table.sort(ids, function(a, b) return tonumber(a) < tonumber(b) end)
  return ids, horizon == math.huge
end

-- The oldest items that no group is working on and that make room for `size`, or none if they cannot.
local function victims_for(size)
  local most = 1
  repeat
    local ids, is_all = oldest_of_all(most)
    local victims, gained = {}, 0
    for _, id in ipairs(ids) do
      if not is_busy(id) then victims[#victims + 1], gained = id, gained + stock.size(id) end
      if items + #victims >= 1 and bytes + gained >= size then return victims end
    end
    most = most * 8
  until is_all or #ids - #victims >= 4096 -- so many are busy that looking on would hold up the server
  return {}
end

local function push_out(victim)
  note_drop(victim, 'dropped_overflow')
  if #stock.groups() == 0 then return discard(victim, 'dropped_overflow') end
  local marks = marks_of(victim)
  for _, group in ipairs(stock.groups()) do
    if not marks[group] then
      stock.close(group, {victim}, false)
      mark(group, {victim}, 'dropped_overflow')
    end
  end
end

local function put_all()
  if state.finished then return 'finished' end
  if audience_changed(audience) then return 'audience' end
  for i = REST, #ARGV, 5 do
    local size, location, version, reservation = tonumber(ARGV[i]), ARGV[i + 1], ARGV[i + 3], ARGV[i + 4]
    local fits = (items >= 1 and bytes >= size) or (reservation ~= '' and call('ZSCORE', RESERVED, reservation))
    if size > limit('max_bytes') then
      pushed = ARGV[i]
      return 'too_large'
    end
    if not fits then
      press()
      if when_full == 'raise' then return 'full' end
      if when_full == 'wait' then return block(token, size) end
    end
    if location == ASKING then return 'room' end
    if not fits then register() end
    while not fits do -- more than once if `max_waiting` binds a group that the victims had left
      local victims = victims_for(size)
      if #victims == 0 then break end
      for _, victim in ipairs(victims) do push_out(victim) end
      pushed, items, bytes = pushed + #victims, room('max_items')
      fits = items >= 1 and bytes >= size
    end
    if fits then
      last = last + 1
      local id = int(last)
      call('XADD', STREAM, id .. '-0', 'r', ARGV[i + 2])
      listed[#listed + 1] = id
      listed[#listed + 1] = ARGV[i] .. ' ' .. adopt(location) .. ' ' .. version .. time
      if paced and version ~= '-' then call('ZADD', DUE, version, pad(id)) end
      items, bytes, kept = items - 1, bytes - size, kept + 1
      count('items', 1)
      count('bytes', size)
    else -- too much of the room is held by readers
      free(adopt(location))
      count('dropped_overflow', 1)
      pushed = pushed + 1
    end
    if reservation ~= '' then call('ZREM', RESERVED, reservation) end
    taken = taken + 1
  end
  return 'ok'
end

local status = put_all()
if taken > 0 then
  register()
  note_writer()
  count('produced', taken)
  if status == 'ok' then call('ZREM', BLOCKED, token) end
  if not pressed then remember('pressure', nil) end
end
return {status, taken, pushed}
