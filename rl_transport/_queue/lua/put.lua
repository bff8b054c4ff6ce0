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

-- Drops the oldest waiting item that no group is working on. Returns whether there was one.
local function push_out()
  local victim
  for _, group in ipairs(stock.groups()) do
    for _, most in ipairs({1, 64, 4096}) do
      local ids, found = oldest_waiting(group, most), nil
      for _, id in ipairs(ids) do
        if not is_busy(id) then found = id break end
      end
      if found and (not victim or tonumber(found) < tonumber(victim)) then victim = found end
      if found or #ids < most then break end
    end
  end
  local first = #stock.groups() == 0 and call('XRANGE', STREAM, '-', '+', 'COUNT', 1)[1]
  victim = first and id_of(first[1]) or victim
  if not victim then return false end
  note_drop(victim, 'dropped_overflow')
  if first then discard(victim, 'dropped_overflow') end
  local marks = marks_of(victim)
  for _, group in ipairs(stock.groups()) do
    if not marks[group] then
      stock.close(group, {victim}, false)
      mark(group, {victim}, 'dropped_overflow')
    end
  end
  return true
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
    while not fits and push_out() do
      pushed, items, bytes = pushed + 1, room('max_items')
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
    else -- all the older ones are being worked on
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
