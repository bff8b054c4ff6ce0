-- The job behind put.lua. Its input is the entries, each as size, location, record, version and
-- reservation. The job is stored only while it makes room for the first of them.

local Budget = require('delivery.budget')
local Bundles = require('payload.bundles')
local Jobs = require('run.jobs')
local Overflow = require('queue.overflow')
local Pacing = require('queue.pacing')
local Payloads = require('payload.payloads')
local Stream = require('queue.stream')
local Waiters = require('delivery.waiters')
local Writers = require('delivery.writers')
local M = ...

-- Stores the entries that start at these positions of `words`.
local function store(words, positions)
  local last, facts, time, i = recall('last'), {}, ' ' .. int(now()), 1
  while i <= #positions do
    local fields, first, bytes = {}, i, 0
    repeat
      local record = words[positions[i] + 2]
      fields[#fields + 1], fields[#fields + 2], bytes, i = 'r', record, bytes + #record, i + 1
    until i > #positions or not Bundles.has_room_for(words[positions[i] + 2], i - first, bytes)
    local entry = int(last + i - 1) .. '-0'
    Bundles.append(Stream.STREAM, entry, fields)
    local ending = i - first > 1 and time .. ' ' .. entry or time
    for each = first, i - 1 do
      local at, id = positions[each], int(last + each)
      local size, version = words[at], words[at + 3]
      facts[2 * each - 1] = id
      facts[2 * each] = size .. ' ' .. Payloads.adopt(words[at + 1], size) .. ' ' .. version .. ending
      if version ~= '-' and Stream.is_paced() then call('ZADD', Stream.DUE, version, pad(id)) end
    end
  end
  in_pieces('HSET', Stream.FACTS, facts)
  for group in string.gmatch(#positions > 0 and state.groups or '', '%S+') do
    remember('waiting ' .. group, recall('waiting ' .. group) + #positions)
    Waiters.note_arrival(group)
  end
  remember('last', last + #positions)
  count('items', #positions)
end

function M.put_step(job)
  local words, first = ARGV, REST
  if job.input then words, first = Jobs.input_at(job, 0, 5), 1 end
  local items, bytes, stored = Budget.room()
  local status, admitted, taken, pushed = 'ok', {}, 0, 0
  local most_bytes, hopeless_size = limit('max_bytes'), math.huge
  for at = first, #words, 5 do
    local size, location, reservation = tonumber(words[at]), words[at + 1], words[at + 4]
    if size > most_bytes then
      if taken == 0 then status, pushed = 'too_large', words[at] end -- else the next commit begins with it
      break
    end
    local fits = (items >= 1 and bytes >= size) or (reservation ~= '' and call('ZSCORE', Pacing.RESERVED, reservation))
    if not fits then
      Budget.note_full()
      if choice('when_full') ~= 'drop_oldest' then
        status = choice('when_full') == 'raise' and 'full' or Budget.block(job.token, size)
        break
      end
    end
    if location == Payloads.ASKING then status = 'room' break end
    if (not fits or job.way) and size < hopeless_size then
      store(words, admitted)
      local victims
      admitted, fits, victims = {}, Overflow.make_room_for(job, size)
      if fits == nil and taken == 0 then return end
      pushed, hopeless_size = pushed + victims, fits == false and size or hopeless_size
      if fits == nil then break end
      items, bytes, stored = Budget.room()
    end
    if state.gone_back_to and Pacing.is_abandoned_put(words[at + 3], reservation) then
      Payloads.free(Payloads.adopt(location))
      count('dropped_stale', 1)
    elseif fits then
      admitted[#admitted + 1], items, stored, hopeless_size = at, items - 1, stored + 1, math.huge
      bytes = bytes - Budget.cost(size, stored)
      count('bytes', size)
    else -- too much of the room is held by readers
      Payloads.free(Payloads.adopt(location))
      count('dropped_overflow', 1)
      pushed = pushed + 1
    end
    if reservation ~= '' then call('ZREM', Pacing.RESERVED, reservation) end
    taken = taken + 1
  end
  if taken > 0 then
    store(words, admitted)
    if call('HEXISTS', OBJECT .. 'writers', ME) == 0 then Writers.note_writer() end
    count('produced', taken)
    if status == 'ok' then Budget.unblock(job.token) end
    Budget.note_not_full()
  end
  return {status, taken, pushed}
end
