-- The log of a trajectory buffer: a stream of chunks, and of notes that a handle has left or the buffer has finished.
--
-- Steps have consecutive keys, and those from `state.floor` up to `state.end` are stored. An entry's id is the key
-- after its last step, and a time. Its facts are "first steps size payload source top": `size` is what it adds to
-- the buffer's bytes, `source` numbers the writer's handle, and `top` is the highest priority before it. A chunk is
-- deleted when the last of its steps is evicted.

local Jobs = require('run.jobs')
local Memory = require('trajectories.memory')
local Payloads = require('payload.payloads')
local Writers = require('delivery.writers')
local M = ...

M.LOG = OBJECT .. 'log'
M.LAYOUT = OBJECT .. 'layout'
M.SOURCES = OBJECT .. 'sources' -- seat -> the source that it has written as
M.HOLES = OBJECT .. 'holes' -- "first end" of each chunk that is unreadable and counted as dropped, by its first key
M.PAGES = OBJECT .. 'priority_pages' -- page -> how many updates it has had
M.PAGE_BYTES = OBJECT .. 'priority_bytes' -- page -> the bytes that it has gained since it was compacted
M.PAGE_KEYS = 32768
local LEAST_WINDOW, MOST_WINDOW = 16, 1024

function M.updates_of(page) return OBJECT .. 'priorities:' .. int(page) end
function M.parse_facts(facts) return string.match(facts, '^(%d+) (%d+) (%d+) (%S+) ') end
function M.stored_layout() return call('GET', M.LAYOUT) end
function M.writers_failures(words) return words == 'workers_failed' and Writers.latest_failures(0) or {} end

function M.store_layout(layout)
  call('SET', M.LAYOUT, layout)
  remember('layout', math.max(now(), recall('layout') + 1))
end

-- How many steps a handle may have unconfirmed. Without pacing, this sets no limit.
function M.window(rate, slack)
  return rate and int(math.max(LEAST_WINDOW, math.min(MOST_WINDOW, slack / rate))) or 0
end

function M.note_priority(priority)
  if tonumber(priority) > tonumber(state.top or -1) then remember('top', priority) end
end

function M.add(steps, size, payload, source, record)
  local first, time = recall('end'), math.max(now(), recall('time') + 1)
  local id = int(first + steps) .. '-' .. int(time)
  local facts = table.concat({int(first), int(steps), int(size), payload, source, state.top or -1}, ' ')
  call('XADD', M.LOG, id, 'facts', facts, 'record', record)
  remember('end', first + steps)
  remember('time', time)
  remember('last', id)
end

-- The open episodes of that source, or with 0 of all, count as truncated.
function M.note_ending(source)
  M.add(0, 0, '-', source, '')
  wake('data')
end

local function raise_floor(floor)
  local before = recall('floor')
  local steps = floor - before
  if steps <= 0 then return end
  for _, hole in ipairs(call('ZRANGEBYSCORE', M.HOLES, '-inf', '(' .. int(floor))) do
    local first, last = string.match(hole, '^(%d+) (%d+)$')
    steps = steps - (math.min(tonumber(last), floor) - math.max(tonumber(first), before))
    if tonumber(last) <= floor then call('ZREM', M.HOLES, hole) end
  end
  remember('floor', floor)
  count('items', -steps)
  count('dropped_overflow', steps)
end

-- Deletes one page of priorities that names only evicted steps. Returns whether there was one.
local function forget_a_page()
  local page = recall('first_page')
  if (page + 1) * M.PAGE_KEYS > recall('floor') then return false end
  call('UNLINK', M.updates_of(page))
  call('HDEL', M.PAGES, int(page))
  call('HDEL', M.PAGE_BYTES, int(page))
  remember('first_page', page + 1)
  return true
end

function M.evict_step()
  raise_floor(recall('end') - (limit('max_steps') or recall('end')))
  if forget_a_page() then return end
  Memory.count_reserve()
  local is_over = state.loader ~= ME and counter('bytes') > (Memory.budget() or math.huge)
  if recall('floor') == 0 and not is_over then return true end
  local oldest = call('XRANGE', M.LOG, '-', is_over and '+' or int(recall('floor')), 'COUNT', 1)[1]
  if not oldest then return true end
  local first, steps, size, payload = M.parse_facts(oldest[2][2])
  if first + steps > recall('floor') then
    if not limit('max_bytes') then
      if first + steps == recall('end') then return true end -- the newest steps stay, however small the share is
      remember('shortage', state.shortage or 'untold')
    end
    remember('is_full', 1)
  end
  raise_floor(first + steps)
  call('XDEL', M.LOG, oldest[1])
  Payloads.free(payload)
  count('bytes', -tonumber(size))
  spend(4)
end

function M.evict() Jobs.start_job('evict', M.evict_step, {}) end
