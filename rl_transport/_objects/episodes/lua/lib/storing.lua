-- The steps of a store: numbering a bundle, listing it, and the reply. store.lua adds what is done if it has no room,
-- or if its numbers are not new.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Claiming = require('episodes.claiming')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Ranges = require('delivery.ranges')
local M = ...

M.publisher = args.worker .. ' ' .. args.agent
M.numbering = Current.numbering()
M.is_finished = Ending.is_finished(args.opened)
M.is_sole_agent = state.needed == args.agent

local cursor, has_counted, last, taken, produced = nil, false, '-', 0, 0
local known = {} -- padded number -> what the index lists for it

function M.is_outdated(origin) return origin ~= '' and string.sub(origin, 2) ~= M.numbering end

function M.listed(number)
  known[number] = known[number] or Index.listed_at(number) or ''
  return known[number]
end

-- Whoever changes the index says so, since what is known of it may no longer hold.
function M.note_index_changed() known = {} end

-- The worker's lowest own number that is neither freed nor stored. Nil if the search must go on in another call.
function M.own_next()
  cursor = cursor or call('HGET', Parts.CURSORS, M.publisher) or 0
  repeat
    cursor = cursor + (args.worker - cursor) % Current.num_workers
    local freed = Ranges.freed_until(cursor)
    local listed = not freed and M.listed(pad(cursor))
    if listed == '' or (listed and not Parts.is_played(listed, args.worker, args.agent)) then return cursor end
    cursor = (freed or cursor) + 1
    spend(1)
  until work_left <= -PAGE
end

function M.save_cursor()
  if cursor then call('HSET', Parts.CURSORS, M.publisher, int(cursor)) end
end

local function has_place_for_range(bundle)
  return M.is_sole_agent and Index.makes_a_range(bundle.stride, bundle.items)
    and not Ranges.has_freed(bundle.first, bundle.last, bundle.stride)
    and Index.has_place_for(bundle.first, bundle.last, bundle.stride)
end

-- A bundle has `items` and `bytes`, its padded first `number`, and its numbers from `first` to `last`. Unless it can be
-- a range, it has them all as `singles`. `is_new` says that none of them is freed or listed. `is_named` says that the
-- worker has not counted them. The result is nil if the worker's next number is needed and not yet found.
function M.bundle_of(sizes, number, stride, origin)
  local is_named = number ~= '' and string.sub(origin, 1, 1) ~= 'n'
  if not is_named and not M.own_next() then return end
  has_counted = has_counted or not (is_named or number == '')
  number = number == '' and pad(cursor) or number
  local first, items, bytes = number + 0, Bundles.measure(sizes)
  local bundle = {sizes = sizes, items = items, bytes = bytes, number = number, stride = stride + 0, first = first,
    last = first + (items - 1) * stride, is_named = is_named, is_new = true, is_at_cursor = first == cursor}
  if items == 1 then
    bundle.singles, bundle.is_new = {number}, M.listed(number) == '' and not Ranges.freed_until(first)
  elseif not has_place_for_range(bundle) then
    bundle.singles = Index.numbers(first, bundle.last, bundle.stride)
    for i, listed in ipairs(Index.listed(bundle.singles)) do
      known[bundle.singles[i]] = listed or ''
      bundle.is_new = bundle.is_new and not listed and not Ranges.freed_until(first + (i - 1) * bundle.stride)
    end
  end
  return bundle
end

-- Its numbers ascend, so the last few include the highest of each owner.
local function note_named(bundle)
  local workers, scored = Current.num_workers, {}
  for i = 1, bundle.stride % workers == 0 and 1 or math.min(bundle.items, workers) do
    local number = bundle.last - (i - 1) * bundle.stride
    scored[2 * i - 1], scored[2 * i] = int(number), int(number % workers)
  end
  call('ZADD', Parts.NAMED, 'GT', unpack(scored))
end

-- Stores a bundle's record. Returns the index's text for its parts.
function M.keep(bundle, location, record, steps)
  if bundle.is_named then note_named(bundle) end
  if bundle.is_at_cursor then
    cursor = cursor + Current.num_workers * (bundle.stride == Current.num_workers and bundle.items or 1)
  end
  return Parts.add_bundle(M.publisher, bundle, location, record, steps)
end

-- Lists a new bundle of the only agent, whose episodes are whole at once.
function M.list(bundle, part)
  M.note_index_changed()
  if not bundle.singles then
    Index.add_range(bundle.first, bundle.last, bundle.stride, part)
    return Demand.note_arrivals_between(bundle.first, bundle.last, bundle.stride)
  end
  Index.add_singles(bundle.singles, part)
  Demand.note_arrivals(bundle.singles)
end

-- The bundle has been kept or dropped.
function M.note_taken(bundle)
  last, taken, produced = bundle.items == 1 and bundle.number or pad(bundle.last), taken + 1, produced + bundle.items
end

-- Ends the call, and returns its reply. A worker that counts is told its next number, since others may have taken that.
function M.conclude(status, fitting, stale)
  if has_counted then M.own_next() end
  M.save_cursor()
  local claimed, attempt
  if taken > 0 then
    count('produced', produced)
    claimed, attempt = Claiming.note_stored(last, produced, args.claims == 1 and M.is_sole_agent and not M.is_finished)
    if status == 'ok' then Budget.unblock(args.worker) end
  end
  return {status, int(taken), fitting or '0', last, cursor and int(cursor) or '-', M.numbering, stale or '0',
    M.is_finished and '1' or '0', claimed, attempt}
end
