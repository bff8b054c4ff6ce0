-- The job behind sample.lua.

local Buckets = require('replay.buckets')
local Ending = require('delivery.ending')
local Items = require('replay.items')
local Jobs = require('run.jobs')
local Limiter = require('delivery.limiter')
local Payloads = require('payload.payloads')
local Pins = require('delivery.pins')
local Seats = require('run.seats')
local Writers = require('delivery.writers')
local M = ...

local HALF_PAGE = PAGE / 2 -- An item here costs about twice the work that it costs in a queue.

-- Drops stale items, and offers those that have cooled down. Returns whether it has done them all.
local function update_offer(job)
  local stale = job.min_version ~= ''
    and call('ZRANGEBYSCORE', Items.VERSIONS, '-inf', '(' .. job.min_version, 'LIMIT', 0, HALF_PAGE) or {}
  for _, key in ipairs(stale) do Items.remove(Items.item_at(key), 'dropped_stale') end
  if #stale > 0 then remember('is_full', nil) end
  if #stale == HALF_PAGE then return false end
  local cooled = call('ZRANGEBYSCORE', Items.COOLING, '-inf', int(now()), 'LIMIT', 0, HALF_PAGE)
  for _, key in ipairs(cooled) do
    local item = Items.item_at(key)
    Items.offer(item)
    Items.save(item)
  end
  in_pieces('ZREM', Items.COOLING, cooled)
  spend(2 * #cooled)
  return #cooled < HALF_PAGE
end

-- The reply, if the sample cannot be drawn now.
local function refuse_sample(job)
  local size = job.count
  local distinct = (limit('max_uses') or limit('cooldown') or not Items.is_random()) and size or 1
  local items, enough = counter('items'), math.max(limit('min_items'), distinct)
  local balance, _, slack = Limiter.owed()
  local lacks_items = items < enough or (balance and balance - size < -slack)
  if not lacks_items and items - call('ZCARD', Items.COOLING) >= distinct then return end
  if lacks_items then
    if Ending.is_finished() then return {'finished', 0} end
    if enough > (limit('max_items') or enough) or (items < enough and state.is_full) then return {'full', enough} end
    if Writers.failures_since(tonumber(job.opened)) then return {'workers_failed', 0} end
  end
  remember('wanted', math.min(size, tonumber(state.wanted or size)))
  remember('distinct', math.min(distinct, tonumber(state.distinct or distinct)))
  Limiter.wake_writers()
  Seats.note_wait('samples ' .. int(size))
  local next_cooled = not lacks_items and call('ZRANGE', Items.COOLING, 0, 0, 'WITHSCORES')[2]
  return {'waiting', next_cooled and int(tonumber(next_cooled) - now()) or 0}
end

-- A sampler that goes in order must list all its keys before it uses any, since a use changes the order. This does one
-- page of that, and returns whether the list is complete.
local function line_up(job)
  if job.at < job.size then
    spend(PAGE / 4)
    in_pieces('SADD', Jobs.scratch(job, 'held'), (Jobs.next_input(job, PAGE)))
    return false
  end
  job.lined_up, job.passed = job.lined_up or 0, job.passed or 0
  local first, keys, chosen = job.lined_up + job.passed, {}, {}
  local spare = call('ZCARD', Items.RANKING) - job.count
  for i, name in ipairs(call('ZRANGE', Items.RANKING, first, first + math.min(PAGE, job.count - job.lined_up) - 1)) do
    keys[i] = int(tonumber(Items.rank_name(name)))
  end
  local held = job.size > 0 and in_pieces('SMISMEMBER', Jobs.scratch(job, 'held'), keys) or {}
  for i, key in ipairs(keys) do
    if held[i] == 1 and job.passed < spare then job.passed = job.passed + 1 else chosen[#chosen + 1] = key end
  end
  in_pieces('RPUSH', Jobs.scratch(job, 'line'), chosen)
  spend(#keys / 4)
  job.lined_up = job.lined_up + #chosen
  return job.lined_up == job.count
end

-- Uses `size` items, and returns each as key:probability:uses. Also returns whether it has pinned any.
local function draw_page(job, size, pins_all)
  local max_uses, cooldown, decay = limit('max_uses'), limit('cooldown'), limit('decay')
  local name, words, pinned = Items.page_name(job.read, job.page), {}, {}
  local line = not Items.is_random() and call('LPOP', Jobs.scratch(job, 'line'), size)
  math.randomseed((job.seed + job.page * 7919) % 2147483647)
  for i = 1, size do
    local key, probability = line and line[i], 1
    if not line then key, probability = Buckets.draw() end
    local item = Items.item_at(key)
    item.uses = int(item.uses + 1)
    words[i] = key .. ':' .. Buckets.exact(probability) .. ':' .. item.uses
    local used_up = max_uses and tonumber(item.uses) >= max_uses
    if pins_all or used_up or item.payload ~= '-' then pinned[#pinned + 1] = key end
    if used_up then
      call('HSET', Items.SPENT, name .. ' ' .. key, Items.facts.get(key))
      Items.remove(item, 'consumed', true)
      remember('is_full', nil)
    else
      if cooldown then
        Items.withdraw(item)
        call('ZADD', Items.COOLING, int(now() + cooldown * 1000000), key)
      elseif Items.sampler == 'least_used' then
        Items.offer(item)
      end
      if decay ~= 1 then Items.set_priority(item, Buckets.exact(tonumber(item.priority) * decay)) end
      Items.save(item)
    end
  end
  Pins.pin(name, pinned)
  job.drawn, job.page = job.drawn + size, job.page + 1
  count('sampled', size)
  remember('samples', recall('samples') + size)
  return table.concat(words, ' '), #pinned > 0
end

function M.sample_step(job)
  if not job.is_admitted then
    if not update_offer(job) then return end
    local refused = refuse_sample(job)
    if refused then return refused end
    job.is_admitted, job.is_lined_up = true, Items.is_random()
  end
  job.is_lined_up = job.is_lined_up or line_up(job)
  if not job.is_lined_up or work_left <= PAGE / 2 then return job.is_lined_up and spend(PAGE) or nil end
  local size = math.min(Payloads.records_in_a_page(), HALF_PAGE, job.count - job.drawn)
  -- A sample that is drawn in a later script pins all its items, since its caller reads them later still.
  local is_paged, name = size < job.count or job.lane ~= nil, Items.page_name(job.read, job.page)
  local words, has_pinned = draw_page(job, size, is_paged)
  if is_paged then call('HSET', Items.DRAWN, name, words) end
  if job.drawn < job.count then return spend(PAGE) end
  Limiter.wake_writers()
  return is_paged and {'paged', job.page} or {'ok', has_pinned and 1 or 0, words}
end
