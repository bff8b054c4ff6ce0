-- Samples `size` items or none, after dropping those older than `min_version`. A sampler that goes in
-- order passes over the keys after REST, which the caller has already, for as long as it has others.
-- ok <whether `read` has pinned any> <each as key:probability:uses> | waiting <microseconds until
-- an item has cooled down, or 0> | again | full | finished | workers_failed. Then sampled_records.

if min_version then
  local stale = call('ZRANGEBYSCORE', VERSIONS, '-inf', '(' .. int(min_version), 'LIMIT', 0, 2000)
  for _, key in ipairs(stale) do remove(item_at(key), 'dropped_stale') end
  if #stale > 0 then remember('pressure', nil) end
  if #stale == 2000 then return {'again', 0} end
end
local cooled = call('ZRANGEBYSCORE', COOLING, '-inf', int(now()), 'LIMIT', 0, math.max(size, 2000))
for _, key in ipairs(cooled) do
  local item = item_at(key)
  offer(item)
  save(item)
end
in_pieces('ZREM', COOLING, cooled)
if #cooled == math.max(size, 2000) then return {'again', 0} end

local max_uses, cooldown, decay = limit('max_uses'), limit('cooldown'), limit('decay')
local distinct = (max_uses or cooldown or not is_random()) and size or 1
local items, enough = counter('items'), math.max(limit('min_items'), distinct)
local balance, _, slack = owed()
local lacks_items = items < enough or (balance and balance - size < -slack)
if lacks_items or items - call('ZCARD', COOLING) < distinct then
  if lacks_items then
    if state.finished then return {'finished', 0} end
    if enough > (limit('max_items') or enough) or (items < enough and state.pressure) then return {'full', enough} end
    if failures_since(opened) then return {'workers_failed', 0} end
  end
  remember('wanted', math.min(size, tonumber(state.wanted or size)))
  remember('distinct', math.min(distinct, tonumber(state.distinct or distinct)))
  wake_writers()
  note_wait('samples ' .. int(size))
  local next_cooled = not lacks_items and call('ZRANGE', COOLING, 0, 0, 'WITHSCORES')[2]
  return {'waiting', next_cooled and int(tonumber(next_cooled) - now()) or 0}
end

math.randomseed(seed)
local ranked = not is_random() and call('ZRANGE', RANKING, 0, size + #ARGV - REST)
local held = {}
for _, key in ipairs(rest()) do held[rank_name(key)] = true end
for i = ranked and #ranked or 0, 1, -1 do
  if held[ranked[i]] and #ranked > size then table.remove(ranked, i) end
end
local words, pinned = {'ok', 0}, {}
for i = 1, size do
  local key, probability = ranked and int(tonumber(rank_name(ranked[i]))), 1
  if not ranked then key, probability = draw() end
  local item = item_at(key)
  item.uses = int(item.uses + 1)
  words[i + 2] = key .. ':' .. exact(probability) .. ':' .. item.uses
  local used_up = max_uses and tonumber(item.uses) >= max_uses
  if used_up or item.payload ~= '-' then
    pinned[#pinned + 1] = key
    call('HINCRBY', PINS, key, 1)
  end
  if used_up then
    call('HSET', SPENT, ME .. ' ' .. read .. ' ' .. key, facts.get(key))
    remove(item, 'consumed')
    remember('pressure', nil)
  else
    if cooldown then
      withdraw(item)
      call('ZADD', COOLING, int(now() + cooldown * 1000000), key)
    elseif sampler == 'least_used' then
      offer(item)
    end
    if decay ~= 1 then set_priority(item, exact(tonumber(item.priority) * decay)) end
    save(item)
  end
end
if #pinned > 0 then
  words[2] = 1
  call('HSET', READS, ME .. ' ' .. read, table.concat(pinned, ' '))
end
count('sampled', size)
remember('samples', recall('samples') + size)
wake_writers()
return words
