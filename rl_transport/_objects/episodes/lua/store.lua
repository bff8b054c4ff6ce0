-- Stores episodes in order, for as long as the budget or a waiting fetch lets them in.
-- Each entry's arguments are its number (none: the worker's next), its origin and its steps. The
-- origin is empty, or c (claimed) or n (counted by the writer) and the numbering it was under.
-- The status "again" means that the search for the worker's next number needs another call.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Workers = require('episodes.workers')

local publisher = args.worker .. ' ' .. args.agent
local current, finished = Current.numbering(), Ending.is_finished(args.opened)
local is_sole_agent = #Current.needed == 1 and Current.needed[1] == args.agent
local _, bytes_left, stored = Budget.room()
local cursor, last, taken, kept, kept_bytes, stale, arrived = nil, '-', 0, 0, 0, 0, 0
local owed = {} -- what `owes` has said, which changes only when a wanted episode arrives

-- Records, the index and arrivals are written in one go, and before anything else looks at them.
local known, written, completed = {}, {}, {}
local fields, entry, bundle_bytes = {}, nil, 0
local has_demand = call('EXISTS', OBJECT .. 'wanted') == 1

local function write_bundle()
  if entry then Bundles.append(Parts.stream(args.worker), entry, fields) end
  fields, entry, bundle_bytes = {}, nil, 0
end

local function write_arrivals()
  if #completed > 0 and in_pieces('ZREM', Demand.WANTED, completed) > 0 then
    arrived, owed = arrived + in_pieces('ZREM', Demand.AWAITED, completed), {}
    if call('EXISTS', Demand.FAILURES) == 1 then in_pieces('HDEL', Demand.FAILURES, completed) end
  end
  completed = {}
end

local function write_index()
  in_pieces('HSET', Parts.INDEX, written)
  known, written = {}, {}
end

local function read_index()
  local numbers = {}
  for i = REST + 3, #ARGV > REST + 6 and #ARGV or 0, 6 do numbers[#numbers + 1] = ARGV[i] end
  for i, listed in ipairs(in_pieces('HMGET', Parts.INDEX, numbers)) do known[numbers[i]] = listed or '' end
end

-- Nil if the search must go on in the next call.
local function own_next()
  write_index()
  local is_found
  cursor = cursor or tonumber(call('HGET', Parts.CURSORS, publisher) or 0)
  cursor, is_found = Parts.next_number(args.worker, args.agent, cursor)
  return is_found and cursor or nil
end

local function is_owing(may_help)
  write_arrivals()
  if owed[may_help] == nil then owed[may_help] = Demand.owes(args.worker, may_help) end
  return owed[may_help]
end

local function is_stale(number, origin)
  if origin == '' or string.sub(origin, 2) == current then return false end
  if string.sub(origin, 1, 1) == 'c' then return string.match(origin, '%d+') ~= Current.round end
  return tonumber(number) ~= cursor
end

-- Why an entry will not be kept, and the parts that its number has.
local function reason_to_drop(number, origin)
  if is_stale(number, origin) then return 'dropped_stale' end
  if Ranges.freed_until(tonumber(number)) then return 'dropped_duplicate' end
  local listed = known[number] or call('HGET', Parts.INDEX, number) or ''
  if listed == '' then return nil, '' end
  local parts = Parts.parts_of(listed)
  local winner = Parts.whole(parts)
  if Parts.part_of(parts, args.worker, args.agent) or (winner and winner[1].worker ~= args.worker) then
    return 'dropped_duplicate'
  end
  return nil, listed
end

-- Returns where the record will lie.
local function add_record(record)
  if entry and not Bundles.has_room_for(record, #fields / 2, bundle_bytes) then write_bundle() end
  if not entry then
    remember('entry', math.max(now(), recall('entry') + 1))
    entry = state.entry .. '-0'
  end
  fields[#fields + 1], fields[#fields + 2], bundle_bytes = 'r', record, bundle_bytes + #record
  return #fields > 2 and entry .. '/' .. int(#fields / 2) or entry
end

local function keep(number, listed, size, location, record, steps)
  local parts = listed .. publisher .. ' ' .. add_record(record) .. ' ' .. size .. ' ' .. steps .. ' '
    .. Payloads.adopt(location, size) .. ';'
  written[#written + 1], written[#written + 2], known[number] = number, parts, parts
  kept, kept_bytes = kept + 1, kept_bytes + size
  bytes_left = bytes_left - Budget.cost(size, stored + kept)
  if not (is_sole_agent or Parts.whole(Parts.parts_of(parts))) then
    return call('SADD', Parts.unfinished(args.worker), number)
  end
  if listed ~= '' then
    write_index()
    call('SREM', Parts.unfinished(args.worker), number)
    Parts.remove_parts(number, args.worker, false, 'dropped_duplicate')
  end
  if has_demand then completed[#completed + 1] = number end
end

local function store_all()
  local fault = Payloads.staging_fault()
  if fault then return fault end
  if args.counts_itself == 1 and not own_next() then return 'again' end
  for i = REST, #ARGV, 6 do
    local size, location, number, origin = ARGV[i], ARGV[i + 1], ARGV[i + 3], ARGV[i + 4]
    if number == '' then
      if finished then return 'finished' end
      if tonumber(args.worker) >= Current.num_workers then return 'no_numbers' end
      if not own_next() then return 'again' end
      number = pad(cursor)
    elseif origin ~= 'n' .. current and string.sub(origin, 1, 1) == 'n' and not own_next() then
      return 'again'
    end
    local dropped, listed = reason_to_drop(number, origin)
    -- A fetch needs every agent's part of an episode. If this part were refused for lack of room,
    -- the agent that claimed the episode would wait for ever, so it is let in.
    local may_help = args.helps == 1 or (not is_sole_agent and origin == '' and ARGV[i + 3] ~= '')
    if not dropped and tonumber(size) > bytes_left
      and not (call('ZSCORE', Demand.AWAITED, number) or is_owing(may_help)) then
      if not finished then return Budget.block(args.worker, size) end
      dropped = 'dropped_discarded' -- nobody will make room any more
    end
    if location == Payloads.ASKING then return 'room' end
    if dropped then
      Payloads.free(Payloads.adopt(location))
      count(dropped, 1)
      if dropped == 'dropped_stale' then stale = stale + 1 end
    else
      keep(number, listed, size, location, ARGV[i + 2], ARGV[i + 5])
      if ARGV[i + 3] ~= '' and string.sub(origin, 1, 1) ~= 'n' then
        call('ZADD', Parts.NAMED, 'GT', int(tonumber(number)), int(Demand.owner_of(number)))
      end
    end
    if cursor and origin ~= '' and tonumber(number) == cursor then cursor = cursor + Current.num_workers end
    last, taken = number, taken + 1
  end
  return 'ok'
end

-- For status: when the caller's present episode began, and a moving average of how long one takes.
local function note_progress()
  local seat = PREFIX .. 'seat:' .. ME
  local before = call('HMGET', seat, 'began', 'opened', 'usual')
  local took = math.max(0, now() - tonumber(before[1] or before[2])) / taken
  call('HSET', seat, 'last', last, 'began', int(now()), 'usual', int((3 * (before[3] or took) + took) / 4))
end

read_index()
local status = store_all()
write_bundle()
write_index()
write_arrivals()
if taken > 0 then
  count('items', kept)
  count('bytes', kept_bytes)
  count('produced', taken)
  note_progress()
  if not is_sole_agent then
    call('HSET', PREFIX .. 'seat:' .. ME, 'attempt', call('HGET', Workers.worker_key(args.worker), 'attempt') or 0)
  end
  if status == 'ok' then Budget.unblock(args.worker) end
end
if args.helps == 0 and (taken > 0 or status == 'blocked') then call('SREM', Demand.HELPERS, publisher) end
if cursor then
  own_next()
  call('HSET', Parts.CURSORS, publisher, int(cursor))
end
-- `short` is how many more awaited episodes must arrive before a waiting fetch can return.
if arrived > 0 and state.short then
  remember('short', arrived < recall('short') and recall('short') - arrived or nil)
  if not state.short then wake('data') end
end
-- A writer that counts by itself must ask before each number up to this one, which may be taken.
local last_doubtful = args.counts_itself == 1 and math.max(tonumber(call('ZSCORE', Parts.NAMED, args.worker) or -1),
  tonumber(call('ZRANGE', Ranges.FREED, -1, -1, 'WITHSCORES')[2] or -1)) or -1
return {status, taken, last, cursor and int(cursor) or '-', current, stale, finished and 1 or 0, int(last_doubtful)}
