-- Stores bundles of episodes in order, for as long as the budget or a waiting fetch lets them in. Each bundle's
-- arguments are its first number (none: the worker's next), the stride of its numbers, its origin and its steps. The
-- origin is empty, or c (claimed) or n (counted by the writer) and the numbering it was under.
-- "again" means that the search for the worker's next number needs another call. With `claims`, the caller has stored
-- the only number that it was playing, and the reply has the next, or -1 if there is none.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Workers = require('episodes.workers')

local publisher = args.worker .. ' ' .. args.agent
local current, finished = Current.numbering(), Ending.is_finished(args.opened)
local is_sole_agent = #Current.needed == 1 and Current.needed[1] == args.agent
local cursor, last, taken, produced, stale = nil, '-', 0, 0, 0
local owed = {} -- what `owes` has said, which changes only when a wanted episode arrives

-- Singles and arrivals are written in one go, and before anything else looks at them.
local known, written, completed, named = {}, {}, {}, {}

local function listed(number)
  known[number] = known[number] or Index.listed_at(number) or ''
  return known[number]
end

-- This comes before each range, so it also forgets what is known: the range may change that.
local function write_singles()
  in_pieces('HSET', Index.SINGLES, written)
  known, written = {}, {}
end

local function write_arrivals()
  if #completed > 0 and call('EXISTS', Demand.WANTED) == 1 then Demand.note_arrivals(completed) end
  if #completed > 0 then completed, owed = {}, {} end
end

-- Nil if the search must go on in the next call.
local function own_next()
  local is_found
  cursor = cursor or tonumber(call('HGET', Parts.CURSORS, publisher) or 0)
  cursor, is_found = Parts.next_number(args.worker, args.agent, cursor, listed)
  return is_found and cursor or nil
end

-- The padded numbers of a bundle that is no range, whose places in the index are then known.
local function numbers_of(bundle)
  if bundle.items == 1 then return {bundle.number} end
  local numbers = Index.numbers(bundle.first, bundle.last, bundle.stride)
  for i, text in ipairs(Index.listed(numbers)) do known[numbers[i]] = known[numbers[i]] or text or '' end
  return numbers
end

local function is_stale(number, origin)
  if string.sub(origin, 1, 1) == 'c' then return string.match(origin, '%d+') ~= Current.round end
  return tonumber(number) ~= cursor
end

local function is_duplicate(number)
  local parts = Parts.parts_of(listed(number))
  local winner = Parts.whole(parts)
  return Parts.part_of(parts, args.worker, args.agent) or (winner and winner[1].worker ~= args.worker)
end

-- Why the first of a bundle's episodes that will not be kept will not be.
local function reason_to_drop(bundle, origin)
  local is_outdated = origin ~= '' and string.sub(origin, 2) ~= current
  if is_outdated and (bundle.items > 1 or is_stale(bundle.number, origin)) then return 'dropped_stale' end
  for _, number in ipairs(bundle.singles or {}) do
    if Ranges.freed_until(number + 0) or (listed(number) ~= '' and is_duplicate(number)) then
      return 'dropped_duplicate'
    end
  end
end

-- For a number that may have parts of other agents or workers.
local function add_part(number, part)
  local earlier = listed(number)
  Index.set(number, earlier .. part)
  if Parts.whole(Parts.parts_of(earlier .. part)) then
    call('SREM', Parts.unfinished(args.worker), number)
    Parts.remove_parts(number, args.worker, false, 'dropped_duplicate')
    completed[#completed + 1] = number
  else
    call('SADD', Parts.unfinished(args.worker), number)
  end
  known[number] = nil
end

local function note_named(number)
  local owner = int(Demand.owner_of(number))
  if tonumber(number) > tonumber(named[owner] or -1) then named[owner] = number end
end

local function keep_singles(numbers, part, is_named)
  for _, number in ipairs(numbers) do
    if is_sole_agent and known[number] == '' then
      written[#written + 1], written[#written + 2], known[number] = number, part, part
      completed[#completed + 1] = number
    else
      add_part(number, part)
    end
    if is_named then note_named(number) end
  end
end

local function keep_range(bundle, part, is_named)
  Index.add_range(bundle.first, bundle.last, bundle.stride, part)
  if is_named then note_named(pad(bundle.last)) end
  Demand.note_arrivals_between(bundle.first, bundle.last, bundle.stride)
  owed = {}
end

-- The status that ends the call for a bundle over the budget, if any, and how many of its episodes may come in. Those
-- up to the last one that a fetch waits for always may.
local function over_budget(bundle, sizes, may_help)
  write_arrivals()
  if owed[may_help] == nil then owed[may_help] = Demand.owes(args.worker, may_help) end
  if owed[may_help] or call('ZSCORE', Demand.AWAITED, bundle.number) then
    if bundle.items == 1 then return end
    local numbers, needed = Index.numbers(bundle.first, bundle.last, bundle.stride), 0
    for i, owner in ipairs(in_pieces('ZMSCORE', Demand.AWAITED, numbers)) do
      needed = owner and tonumber(owner) ~= Demand.GIVEN_UP and i or needed
    end
    return needed < bundle.items and 'split' or nil, needed
  end
  if finished then return bundle.items == 1 and 'discard' or 'split', 0 end -- nobody will make room any more
  return Budget.hold_back(args.worker, sizes)
end

-- A bundle's padded first `number`, and its numbers from `first` to `last`. It has `singles` unless it can be a range.
local function bundle_at(number, stride, items)
  local bundle = {number = number, first = number + 0, last = number + (items - 1) * stride, stride = stride + 0,
    items = items}
  if is_sole_agent and Index.makes_a_range(bundle.stride, items)
    and not Ranges.has_freed(bundle.first, bundle.last, bundle.stride) then
    write_singles()
    if Index.has_place_for(bundle.first, bundle.last, bundle.stride) then return bundle end
  end
  bundle.singles = numbers_of(bundle)
  return bundle
end

-- Returns a status if the bundle is not taken.
local function store(sizes, location, record, number, stride, origin, steps)
  local is_named, items, bytes = number ~= '' and string.sub(origin, 1, 1) ~= 'n', Bundles.measure(sizes)
  local is_own = number == ''
  if is_own then
    if finished then return 'finished' end
    if tonumber(args.worker) >= Current.num_workers then return 'no_numbers' end
    if not own_next() then return 'again' end
    number = pad(cursor)
  elseif not is_named and origin ~= 'n' .. current and not own_next() then
    return 'again'
  end
  local bundle = bundle_at(number, stride, items)
  local dropped = reason_to_drop(bundle, origin)
  if dropped and items > 1 then return 'split', 0 end
  if not dropped and not Budget.has_room(items, bytes) then
    -- A fetch needs every agent's part of an episode. If this part were refused for lack of room,
    -- the agent that claimed the episode would wait for ever, so it is let in.
    local may_help = args.helps == 1 or (not is_sole_agent and origin == '' and is_named)
    local status, fitting = over_budget(bundle, sizes, may_help)
    if status == 'discard' then dropped = 'dropped_discarded' elseif status then return status, fitting end
  end
  if location == Payloads.ASKING then return 'room' end
  if dropped then
    Payloads.free(Payloads.adopt(location))
    count(dropped, 1)
    if dropped == 'dropped_stale' then stale = stale + 1 end
  else
    local part = Parts.add_bundle(publisher, number, stride, sizes, location, record, steps)
    if bundle.singles then keep_singles(bundle.singles, part, is_named) else keep_range(bundle, part, is_named) end
  end
  if bundle.first == cursor and (is_own or origin ~= '') then
    cursor = cursor + Current.num_workers * (bundle.stride == Current.num_workers and items or 1)
  end
  last, taken, produced = pad(bundle.last), taken + 1, produced + items
end

local status, fitting = Payloads.staging_fault(), nil
if not status and args.counts_itself == 1 and not own_next() then status = 'again' end
for i = REST, status and 0 or #ARGV, 7 do
  status, fitting = store(unpack(ARGV, i, i + 6))
  if status then break end
end
status = status or 'ok'

if cursor then
  if args.counts_itself == 1 then own_next() end
  call('HSET', Parts.CURSORS, publisher, int(cursor))
end
write_singles()
write_arrivals()
local highest = {}
for owner, number in pairs(named) do highest[#highest + 1], highest[#highest + 2] = number, owner end
if #highest > 0 then call('ZADD', Parts.NAMED, 'GT', unpack(highest)) end

local claimed, attempt
if taken > 0 then
  count('produced', produced)
  claimed, attempt = Claiming.note_stored(last, produced, args.claims == 1 and is_sole_agent and not finished)
  if not is_sole_agent then
    call('HSET', PREFIX .. 'seat:' .. ME, 'attempt', call('HGET', Workers.worker_key(args.worker), 'attempt') or 0)
  end
  if status == 'ok' then Budget.unblock(args.worker) end
end
if args.helps == 0 and args.is_first == 1 and (taken > 0 or status == 'blocked') then
  call('SREM', Demand.HELPERS, publisher)
end
-- A writer that counts by itself must ask before each number up to this one, which may be taken. It learns that from a
-- store of nothing.
local last_doubtful = args.counts_itself == 1 and int(math.max(call('ZSCORE', Parts.NAMED, args.worker) or -1,
  call('ZRANGE', Ranges.FREED, -1, -1, 'WITHSCORES')[2] or -1)) or '-1'
return {status, taken, fitting or 0, last, cursor and int(cursor) or '-', current, stale, finished and 1 or 0,
  last_doubtful, claimed, attempt}
