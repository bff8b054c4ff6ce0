-- The job behind put.lua. Its input is the bundles, each as sizes, location, record, version and reservation. The job
-- is stored only while it makes room for the first of them.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Items = require('queue.items')
local Jobs = require('run.jobs')
local Overflow = require('queue.overflow')
local Pacing = require('delivery.pacing')
local Payloads = require('payload.payloads')
local Reservations = require('queue.reservations')
local Stream = require('queue.stream')
local Waiters = require('delivery.waiters')
local Writers = require('delivery.writers')
local M = ...

-- Appends a bundle, and calls `on_arrival` with each group.
function M.store(sizes, location, record, version, on_arrival)
  local items, bytes = Bundles.measure(sizes)
  local last = recall('last') + items
  Stream.append(last, sizes, Payloads.adopt(location, bytes, items), version, int(server_time()), record)
  remember('last', last)
  count('produced', items)
  count('items', items)
  count('bytes', bytes)
  for group in string.gmatch(state.groups or '', '%S+') do
    remember('waiting ' .. group, recall('waiting ' .. group) + items)
    on_arrival(group)
  end
end

local function note_due(items, version)
  local due = {}
  for i = 1, items do due[2 * i - 1], due[2 * i] = version, pad(recall('last') - items + i) end
  in_pieces('ZADD', Pacing.DUE, due)
end

local pushed, hopeless_size -- in this call: the items dropped for room, and the least size that found none

-- What becomes of a bundle for which there is no room: "store", "drop", "later" if room is still being made, or the
-- status and the detail with which the call ends. One that fits in part is sent back to be split.
local function without_room(job, sizes, is_asking)
  local items, bytes = Bundles.measure(sizes)
  local when_full, first = choice('when_full'), Bundles.bytes_of(sizes, 0, 1)
  if first > limit('max_bytes') then return 'too_large', int(first) end
  if when_full ~= 'drop_oldest' then
    if not Budget.has_room(1, first) then
      Budget.note_full()
      if when_full == 'raise' then return 'full' end
    end
    return Budget.hold_back(job.token, sizes)
  end
  if items > 1 and (items > Items.most_ready() or bytes > limit('max_bytes')) then return 'split', 0 end
  Budget.note_full()
  if is_asking then return 'room' end
  local fits, victims = false, 0
  if items > 1 or bytes < hopeless_size then fits, victims = Overflow.make_room_for(job, items, bytes) end
  pushed = pushed + victims
  if fits == nil then return 'later' end
  if fits then return 'store' end
  if items > 1 then return 'split', 0 end
  pushed, hopeless_size = pushed + 1, math.min(bytes, hopeless_size) -- too much of the room is held by readers
  return 'drop', 'dropped_overflow'
end

local function fate_of(job, sizes, location, version, reservation)
  local items, bytes = Bundles.measure(sizes)
  local fits = Budget.has_room(items, bytes) and not job.way
  if reservation ~= '' or state.gone_back_to then
    if location ~= Payloads.ASKING and Reservations.is_abandoned_put(version, reservation) then
      return 'drop', 'dropped_stale'
    end
    fits = fits or (bytes <= limit('max_bytes') and call('ZSCORE', Pacing.RESERVED, reservation))
  end
  if not fits then return without_room(job, sizes, location == Payloads.ASKING) end
  return location == Payloads.ASKING and 'room' or 'store'
end

function M.put_step(job)
  local words, first = ARGV, REST
  if job.input then words, first = Jobs.input_at(job, 0, 5), 1 end
  local status, detail = 'ok', nil
  job.taken, pushed, hopeless_size = 0, 0, math.huge
  for at = first, #words, 5 do
    local sizes, location, version, reservation = words[at], words[at + 1], words[at + 3], words[at + 4]
    local fate, why = fate_of(job, sizes, location, version, reservation)
    local items = Bundles.measure(sizes)
    if fate == 'store' then
      M.store(sizes, location, words[at + 2], version, Waiters.note_arrival)
      if version ~= '-' and Pacing.is_paced() then note_due(items, version) end
      hopeless_size = math.huge
    elseif fate == 'drop' then
      Payloads.free(Payloads.adopt(location, nil, items))
      count('produced', items)
      count(why, items)
    else
      if fate == 'later' and job.taken == 0 then return end
      if fate ~= 'later' then status, detail = fate, why end
      break
    end
    if reservation ~= '' then call('ZREM', Pacing.RESERVED, reservation) end
    job.taken = job.taken + 1
  end
  if job.taken > 0 then
    if job.is_first ~= false then Writers.note_writer() end
    if status == 'ok' then Budget.unblock(job.token) end
    Budget.note_not_full()
  end
  return {status, job.taken, detail or 0, pushed}
end
