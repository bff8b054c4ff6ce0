-- Reads episodes if enough of them are there, and else records that they are wanted and awaited.
-- Deletes nothing, so a repeat reads the same. The first `size` numbers after REST are asked for;
-- the others are only requested. With `max_steps`, the shortest prefix that settles it is enough.
-- A caller that only `looks` gets no records.
-- ok <round> <positions found, or none if all were> <records> <how many lie within the cap>
-- | waiting <round> | gone <number> | no_steps <number> | agents <agents> | finished | closed
-- | workers_failed | failed_twice <number> <notes> | restarted

if round ~= '' and round ~= state.round then return {'restarted'} end
if agents == '' and #state.needed > 1 then return {'agents', state.needed} end
if agents ~= '' then state.needed = words(agents) end

local numbers, ahead = rest(size), {}
for i = REST + size, #ARGV do ahead[#ahead + 1] = ARGV[i] end
local listed = in_pieces('HMGET', INDEX, numbers)
local sets, positions, missing, steps, cut = {}, {}, {}, 0, size

for i, number in ipairs(numbers) do
  local set = listed[i] and whole(parts_of(listed[i]))
  if not set and freed_until(tonumber(number)) then
    -- An earlier fetch with the same cap has discarded the tail.
    for later = i, max_steps and size or 0 do
      if not freed_until(tonumber(numbers[later])) then return {'gone', number} end
    end
    if not max_steps or i == 1 then return {'gone', number} end
    cut = i - 1
    break
  elseif not set then
    missing[#missing + 1] = number
  else
    if max_steps and #missing == 0 then
      for _, part in ipairs(set) do
        if part.steps == '-' then return {'no_steps', number} end
        steps = steps + tonumber(part.steps)
      end
      if steps > max_steps and i > 1 then cut = i - 1 break end
    end
    sets[#sets + 1], positions[#positions + 1] = set, i - 1
    if max_steps and #missing == 0 and steps >= max_steps then cut = i break end
  end
end

local scores = want(missing)
if #ahead > 0 then want(lacking(ahead)) end
local short = max_steps and math.min(#missing, 1) or at_least - #sets

if short <= 0 then
  for _, number in ipairs(missing) do call('ZADD', AWAITED, GIVEN_UP, number) end
  local records = {}
  -- A worker's episodes usually lie in the order in which they are asked for, so read ahead.
  local found, left, last = {}, {}, {}
  for _, set in ipairs(sets) do
    for _, part in ipairs(set) do left[part.worker], last[part.worker] = (left[part.worker] or 0) + 1, part.entry end
  end
  for _, set in ipairs(looks == 0 and sets or {}) do
    for _, part in ipairs(set) do
      local worker, known = part.worker, found[part.worker]
      if not known then
        known = {}
        found[worker] = known
        for _, entry in ipairs(call('XRANGE', stream(worker), part.entry, last[worker], 'COUNT', left[worker])) do
          known[entry[1]] = entry[2][2]
        end
      end
      local entry = not known[part.entry] and call('XRANGE', stream(worker), part.entry, part.entry)[1]
      records[#records + 1] = known[part.entry] or (entry and entry[2][2]) or false
    end
  end
  return {'ok', state.round, #sets < size and positions or false, records, cut}
end

if is_finished(opened) then return {'finished'} end
if max_steps then missing, scores = {missing[1]}, {scores[1]} end

-- Whether enough of the missing numbers can still come.
local function has_helper()
  for _, helper in ipairs(call('SRANDMEMBER', HELPERS, 100)) do
    if not is_vacant(tonumber(string.match(helper, '^%d+'))) then return true end
  end
end
local possible, poisoned, helped = #missing, nil, nil
for i, number in ipairs(missing) do
  if scores[i] == FAILED_TWICE then
    possible, poisoned = possible - 1, poisoned or number
  elseif scores[i] == ANYONE and state.num_workers and is_vacant(owner_of(number)) then
    if helped == nil then helped = has_helper() or false end
    if not helped then possible = possible - 1 end
  end
end
if possible < short then
  if poisoned then -- reported once; the next fetch tries it afresh
    local notes = string.match(call('HGET', FAILURES, poisoned) or '0 - ', '^%d+ %S+ (.*)$')
    unwant({poisoned})
    return {'failed_twice', poisoned, notes}
  end
  if call('ZCOUNT', VACANT, int(opened), '+inf') > 0 then return {'workers_failed'} end
  local closed_at = tonumber(call('HGET', STATE, 'closed_at') or 0)
  if closed_at >= opened and now() - closed_at >= grace
    and call('ZCARD', VACANT) >= math.max(state.num_workers, call('SCARD', WORKERS)) then
    return {'closed'}
  end
end

local awaited = {}
for i, number in ipairs(missing) do
  awaited[2 * i - 1], awaited[2 * i] = int(owner_of(number)), number
end
in_pieces('ZADD', AWAITED, awaited)
call('HSET', STATE, 'short', math.min(short, state.short or short))
if call('EXISTS', BLOCKED) == 1 then -- whoever owes one of these may now store past the budget
  for _, score in ipairs(scores) do
    if score > UNDEALT then announce(score) elseif score <= claimed_by(0) then announce(claimed_by(score)) end
  end
end
return {'waiting', state.round}
