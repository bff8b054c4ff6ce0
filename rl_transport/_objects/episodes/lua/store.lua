-- Stores bundles of episodes in order, for as long as the budget or a waiting fetch lets them in. Each bundle's
-- arguments are its first number (none: the worker's next), the stride of its numbers, its origin and its steps. The
-- origin is empty, or c (claimed) or n (counted by the writer) and the numbering it was under.
-- "again" means that the search for the worker's next number needs another call. With `claims`, the caller has stored
-- the only number that it was playing, and the reply has the next, or -1 if there is none. `backlog` is how many bytes
-- of unconfirmed episodes the caller has to store.

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Storing = require('episodes.storing')
local Workers = require('episodes.workers')

local stale = 0
local owed = {} -- what `owes` has said, which changes only when a wanted episode arrives

local function is_stale(bundle, origin)
  if not Storing.is_outdated(origin) then return false end
  if bundle.items > 1 then return true end
  if bundle.is_named then return string.match(origin, '%d+') ~= Current.round end
  return not bundle.is_at_cursor
end

-- A whole episode takes no more parts from another worker, or from a later attempt of its own.
local function has_duplicate(bundle)
  for _, number in ipairs(not bundle.is_new and bundle.singles or {}) do
    local parts = Parts.parts_of(Storing.listed(number))
    local winner = Parts.whole(parts)
    if Ranges.freed_until(number + 0) or Parts.part_of(parts, args.worker, args.agent)
      or (winner and (winner[1].worker ~= args.worker or Workers.is_from_before_restart(winner[1]))) then
      return true
    end
  end
end

-- For numbers that may have parts of other agents or workers.
local function add_parts(numbers, part)
  local completed = {}
  for _, number in ipairs(numbers) do
    local listed = Storing.listed(number) .. part
    Index.set(number, listed)
    if Parts.whole(Parts.parts_of(listed)) then
      call('SREM', Parts.unfinished(args.worker), number)
      Parts.remove_parts(number, args.worker, false, 'dropped_duplicate')
      completed[#completed + 1], owed = number, {}
    else
      call('SADD', Parts.unfinished(args.worker), number)
    end
  end
  Storing.note_index_changed()
  Demand.note_arrivals(completed)
end

-- A worker with a backlog takes all the room that it finds. If each were woken as soon as one episode fits, all but the
-- first would call in vain. So each waits for the room of a whole turn, which is at most its share of the budget. A
-- wanted episode waits for no turn, since the trainer may poll for it before it frees any more.
local function turn(bundle)
  if args.backlog == 0 or call('ZSCORE', Demand.WANTED, bundle.number) then return 0 end
  return math.min(args.backlog, math.floor(limit('max_bytes') / math.max(8, Current.num_workers)))
end

-- The status that ends the call for a bundle over the budget, if any, and how many of its episodes may come in. Those
-- up to the last one that a fetch waits for always may.
local function over_budget(bundle, may_help)
  if owed[may_help] == nil then owed[may_help] = Demand.owes(args.worker, may_help) end
  if owed[may_help] or call('ZSCORE', Demand.AWAITED, bundle.number) then
    if bundle.items == 1 then return end
    local numbers, needed = Index.numbers(bundle.first, bundle.last, bundle.stride), 0
    for i, owner in ipairs(in_pieces('ZMSCORE', Demand.AWAITED, numbers)) do
      needed = owner and tonumber(owner) ~= Demand.GIVEN_UP and i or needed
    end
    return needed < bundle.items and 'split' or nil, needed
  end
  if Storing.is_finished then return bundle.items == 1 and 'discard' or 'split', 0 end -- nobody will make room any more
  return Budget.hold_back(args.worker, bundle.sizes, turn(bundle))
end

-- Returns a status if the bundle is not taken.
local function store(sizes, location, record, number, stride, origin, steps)
  if number == '' and Storing.is_finished then return 'finished' end
  if number == '' and args.worker + 0 >= Current.num_workers then return 'no_numbers' end
  local bundle = Storing.bundle_of(sizes, number, stride, origin)
  if not bundle then return 'again' end
  local dropped = is_stale(bundle, origin) and 'dropped_stale' or has_duplicate(bundle) and 'dropped_duplicate'
  if dropped and bundle.items > 1 then return 'split', 0 end
  if not dropped and not Budget.has_room(bundle.items, bundle.bytes) then
    -- A fetch needs every agent's part of an episode. If this part were refused for lack of room,
    -- the agent that claimed the episode would wait for ever, so it is let in.
    local may_help = args.helps == 1 or (not Storing.is_sole_agent and origin == '' and bundle.is_named)
    local status, fitting = over_budget(bundle, may_help)
    if status == 'discard' then dropped = 'dropped_discarded' elseif status then return status, fitting end
  end
  if location == Payloads.ASKING then return 'room' end
  if dropped then
    Payloads.free(Payloads.adopt(location))
    count(dropped, 1)
    if dropped == 'dropped_stale' then stale = stale + 1 end
  else
    local part = Storing.keep(bundle, location, record, steps)
    if Storing.is_sole_agent and bundle.is_new then
      Storing.list(bundle, part)
      owed = {}
    else
      add_parts(bundle.singles, part)
    end
  end
  Storing.note_taken(bundle)
end

local status, fitting, has_stored = Payloads.staging_fault(), nil, false
for i = REST, status and 0 or #ARGV, 7 do
  status, fitting = store(unpack(ARGV, i, i + 6))
  if status then break end
  has_stored = true
end

if has_stored and not Storing.is_sole_agent then
  call('HSET', PREFIX .. 'seat:' .. ME, 'attempt', call('HGET', Workers.worker_key(args.worker), 'attempt') or 0)
end
if args.helps == 0 and args.is_first == 1 and (has_stored or status == 'blocked') then
  call('SREM', Demand.HELPERS, Storing.publisher)
end
return Storing.conclude(status or 'ok', fitting, stale)
