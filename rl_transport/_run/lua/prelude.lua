-- The names that every script and module can use without asking for them. .luacheckrc lists them.
--
-- Redis does not roll a script back, so a script checks first and writes afterwards. It returns a
-- list that starts with a status word. Its declaration in Python names the other elements.

local RUN = KEYS[1]
local PREFIX = string.sub(RUN, 1, -4)
local SCOPE = ARGV[1] -- "kind:name:" of the object that the call is about, or empty
local ME = ARGV[2] -- the calling seat, or the calling member if there is no object
local OBJECT = PREFIX .. SCOPE -- the start of that object's keys
local MEMBER = string.sub(ME, 1, 20)
local call = redis.call

-- Redis serves nobody else while a script runs, so a script handles about one page of items.
local PAGE = 1024
local work_left = PAGE
local function spend(items) work_left = work_left - items end

-- Modules put here what they have to save when the script ends. See lib/entry.lua.
local at_end = {}

-- tostring keeps only 14 digits.
local function int(number) return string.format('%d', number) end

-- Padded numbers sort as text.
local function pad(number) return string.format('%015d', number) end

-- The id of a seat, a payload or a file starts with that of the member that made it.
local function member_of(id) return string.sub(id, 1, 20) end

local server_clock -- a script reads it once
local function server_time()
  server_clock = server_clock or call('TIME')
  return server_clock[1] * 1000000 + server_clock[2]
end

-- The server's clock can be set back, and a failover can move to a server whose clock is behind. Events are ordered by
-- their times, so the run adds a `skew` that keeps its time ahead of the `latest` that `note_time` has stored.
local microseconds, skew
local function now()
  if not microseconds then
    local time, stored = server_time(), call('HMGET', RUN, 'skew', 'latest')
    microseconds = math.max(time + (stored[1] or 0), (stored[2] or 0) + 1)
    skew = microseconds - time
  end
  return microseconds
end

local function note_time() call('HSET', RUN, 'latest', int(now()), 'skew', int(skew)) end

local function wake(topic) call('SPUBLISH', OBJECT .. topic, '') end

local function split(text)
  local list = {}
  for word in string.gmatch(text or '', '[^ ,]+') do list[#list + 1] = word end
  return list
end

local function add_to(lists, key, value)
  local list = lists[key] or {}
  lists[key], list[#list + 1] = list, value
end

local function hash(key, fields)
  local flat = call('HGETALL', key)
  fields = fields or {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Runs a command on one key and a list that may be too long for `unpack`. Replies that are lists
-- are joined, and replies that are numbers are added up.
local function in_pieces(command, key, list)
  if #list <= 2000 then return #list > 0 and call(command, key, unpack(list)) or {} end
  local joined, sum = {}, nil
  for first = 1, #list, 2000 do
    local reply = call(command, key, unpack(list, first, math.min(first + 1999, #list)))
    if type(reply) == 'number' then sum = (sum or 0) + reply end
    for i = 1, type(reply) == 'table' and #reply or 0 do joined[#joined + 1] = reply[i] end
  end
  return sum or joined
end

-- The arguments that follow the named ones.
local function rest(most)
  local list = {}
  for i = 1, most or #ARGV - REST + 1 do list[i] = ARGV[REST + i - 1] end
  return list
end

-- One hash has the object's state, its counters as "#name", and a copy of its settings as "=name". whole.lua and
-- common.lua each have it as `state`, with `remember`, `count` and `counter`.
local STATE = OBJECT .. 'state'
