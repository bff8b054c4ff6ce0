-- What every script starts with: its context, time, counters, wake-ups and the entry points.
-- A script checks first and writes afterwards, and returns a list that starts with a status word.

local RUN = KEYS[1]
local PREFIX = string.sub(RUN, 1, -4)
local OBJECT = PREFIX .. ARGV[1] -- prefix of the keys of the object at hand, if there is one
local ME = ARGV[2] -- the calling seat, or the calling member if there is no object
local LANE = ARGV[3]
local SHARDED = ARGV[4] == '1'
local WAITED = ARGV[5]
local ALIVE = PREFIX .. 'alive'
local call = redis.call

-- An object's helper file sets on_left, and may set on_open, on_configure, prepare, stats, waits,
-- conclude, and conflict, which says why numeric settings do not go together.
local hooks = {}
-- Tells the caller what it must delete, because a script cannot: 1 for chunks, 2 for files too.
local litter = 0

local function member_of(id) return string.sub(id, 1, 20) end
local MEMBER = member_of(ME)

-- tostring keeps only 14 digits.
local function int(number) return string.format('%d', number) end

-- Padded numbers sort as text.
local function pad(number) return string.format('%015d', number) end

local microseconds
local function now()
  if not microseconds then
    local time = call('TIME')
    microseconds = tonumber(time[1]) * 1000000 + tonumber(time[2])
  end
  return microseconds
end

-- Over maxmemory, Redis refuses a script only if its first write could grow memory.
local function allow_over_maxmemory() call('DEL', KEYS[2]) end

local function wake(topic) call('SPUBLISH', OBJECT .. topic, '') end

local function is_alive(member) return call('ZSCORE', ALIVE, member) ~= false end

local function hash(key)
  local flat, fields = call('HGETALL', key), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- A command on one key with a long list, in pieces that unpack can take. Joins list replies.
local function in_pieces(command, key, list)
  local joined = {}
  for first = 1, #list, 2000 do
    local reply = call(command, key, unpack(list, first, math.min(first + 1999, #list)))
    if type(reply) == 'table' then
      if #list <= 2000 then return reply end
      for i = 1, #reply do joined[#joined + 1] = reply[i] end
    end
  end
  return joined
end

-- A hash that is read once and written at the end. False stands for a missing field.
local function cached(key)
  local cache = {values = {}, changed = {}}
  function cache.get(field)
    if cache.values[field] == nil then cache.values[field] = call('HGET', key, field) end
    return cache.values[field]
  end
  function cache.read_ahead(fields)
    for i, value in ipairs(in_pieces('HMGET', key, fields)) do
      if cache.values[fields[i]] == nil then cache.values[fields[i]] = value end
    end
  end
  function cache.set(field, value) cache.values[field], cache.changed[field] = value, true end
  function cache.save()
    local stored, deleted = {}, {}
    for field in pairs(cache.changed) do
      local value = cache.values[field]
      if value then stored[#stored + 1], stored[#stored + 2] = field, value else deleted[#deleted + 1] = field end
    end
    in_pieces('HSET', key, stored)
    in_pieces('HDEL', key, deleted)
    cache.changed = {}
  end
  return cache
end

local function rest(count)
  local list = {}
  for i = 1, count or #ARGV - REST + 1 do list[i] = ARGV[REST + i - 1] end
  return list
end

-- Counters are summed here and written once, at the end.
local counts = {}
local function count(name, amount) counts[name] = (counts[name] or 0) + amount end
local function counter(name)
  return tonumber(call('HGET', OBJECT .. 'stats', name) or 0) + (counts[name] or 0)
end

-- Settings are stored as JSON. Numbers and null read as a number or nil.
local function setting(name) return call('HGET', OBJECT .. 'settings', name) end
local function number_setting(name) return tonumber(setting(name) or '') end

-- Tells status what the caller waits for. A wait asks again each second, so an old note has lapsed.
local function note_wait(what) call('HSET', PREFIX .. 'seat:' .. ME, 'wait', int(now()) .. ' ' .. what) end

local function forget_seat(seat)
  call('DEL', PREFIX .. 'seat:' .. seat)
  call('SREM', OBJECT .. 'seats', seat)
end

-- Newer servers count Lua's garbage towards maxmemory, and are slow to collect a large reply's.
-- What survives a collection is noted, or a server with many scripts would collect at every call.
local function collect_garbage()
  local beyond = collectgarbage and collectgarbage('count') - 16384 or 0
  if beyond > 0 and beyond > tonumber(call('HGET', RUN, 'lua_kilobytes') or 0) then
    collectgarbage()
    if call('EXISTS', RUN) == 1 then call('HSET', RUN, 'lua_kilobytes', int(collectgarbage('count'))) end
  end
end

local function prepare()
  collect_garbage()
  if hooks.prepare then hooks.prepare() end
end

-- Seats end without their object's help; the object catches up here.
local function review()
  prepare()
  for _ = 1, 1000 do
    local seat = call('LPOP', OBJECT .. 'left')
    if not seat then return end
    local keep = hooks.on_left(seat, hash(PREFIX .. 'seat:' .. seat))
    if not keep then forget_seat(seat) end
  end
end

local function conclude(reply)
  if hooks.conclude then hooks.conclude() end
  if hooks.update_ledger then hooks.update_ledger() end
  if WAITED ~= '' and ME ~= MEMBER and call('EXISTS', RUN) == 1 then
    local side, waited = string.match(WAITED, '^(%S+) (%d+)$')
    count(side, tonumber(waited))
  end
  for name, amount in pairs(counts) do
    if amount ~= 0 then call('HINCRBY', OBJECT .. 'stats', name, int(amount)) end
  end
  reply[#reply + 1] = litter
  return reply
end

-- Nothing is done for a member that has ended, or for a seat that it no longer holds, or
-- before the object has caught up.
local function refusal()
  if ME == MEMBER then return not is_alive(ME) and {'fenced', 0} end
  if call('SISMEMBER', PREFIX .. 'member:' .. MEMBER .. ':seats', ME) == 1 then
    return call('EXISTS', OBJECT .. 'left') == 1 and {'unreviewed', 0}
  end
  return {is_alive(MEMBER) and 'unseated' or 'fenced', 0}
end

-- Entry point for a script that is safe to repeat by its nature.
local function guarded(main)
  local refused = refusal()
  if refused then return refused end
  allow_over_maxmemory()
  prepare()
  return conclude(main())
end

-- Entry point for a script that must not run twice. A lane has one call in flight, and keeps that
-- call's reply (a list of words, returned joined) for a repeat. `details` may add to either.
local function once(main, grows, details)
  local lanes = PREFIX .. 'member:' .. MEMBER .. ':lanes'
  local lane, serial, confirmed = string.match(LANE, '^(%d+) (%d+) (%d+)$')
  local stored = call('HMGET', lanes, lane, 'calls')
  local last, words = string.match(stored[1] or '0 ', '^(%d+) (.*)$')
  if tonumber(last) > tonumber(serial) then return {'superseded', 0} end
  if last ~= serial then
    if not stored[2] then return {'forgotten', 0} end
    local refused = refusal()
    if refused then return refused end
    if tonumber(stored[2]) < tonumber(confirmed) then return {'rolled_back', 0} end
    if not grows then allow_over_maxmemory() end
    call('HINCRBY', lanes, 'calls', 1) -- as the first write, this is refused over maxmemory
    prepare()
    words = table.concat(main(), ' ')
  else
    allow_over_maxmemory()
    prepare()
  end
  call('HSET', lanes, lane, serial .. ' ' .. words) -- in a repeat, this gives WAIT a write to follow
  return conclude({'once', words, details and details(words) or {}})
end
