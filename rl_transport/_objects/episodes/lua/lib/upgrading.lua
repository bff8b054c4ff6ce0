-- Episodes of format 1 or 2. The index has each part as "worker agent entry size steps payload;". Its record lies in
-- its worker's stream, and `entry` is the id of a stream entry, followed by "/2" for the second record in that, and so
-- on. The hash "bundles" says how many records are left in each entry that has had several.

local Demand = require('episodes.demand')
local Index = require('episodes.index')
local Jobs = require('run.jobs')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Workers = require('episodes.workers')
local M = ...

local PART = '(%d+) ([^ ;]+) ([^ ;]+) (%d+) ([^ ;]+) ([^ ;]+);'
local SHARED = OBJECT .. 'bundles'

local function stream(worker) return OBJECT .. 'stream:' .. worker end

local function record_of(worker, entry)
  local id, position = string.match(entry, '^([^/]+)/?(%d*)$')
  local found = call('XRANGE', stream(worker), id, id)[1]
  return found and found[2][2 * (tonumber(position) or 1)], id
end

-- Each part becomes a bundle of its own. Its id is its entry, so that the ids keep their order.
local function convert(number, listed)
  local parts = {}
  for worker, agent, entry, size, steps, payload in string.gmatch(listed, PART) do
    local record, id = record_of(worker, entry)
    local bundle = entry .. '@' .. worker
    call('HSET', Parts.BUNDLES, bundle, table.concat({1, number, 0, payload, size, steps}, ' '))
    if record then call('HSET', Parts.BUNDLES, 'r' .. bundle, record) end
    if call('HINCRBY', SHARED, id, -1) <= 0 then
      call('HDEL', SHARED, id)
      call('XDEL', stream(worker), id)
    end
    parts[#parts + 1] = worker .. ' ' .. agent .. ' ' .. bundle .. ';'
    spend(4 * PAGE / Payloads.records_in_a_page())
  end
  if #parts > 0 then call('HSET', Index.SINGLES, number, table.concat(parts)) end
end

function M.upgrade_step(job)
  if not job.has_converted then
    local flat
    flat, job.has_converted = Jobs.next_of_scan(job, 'HSCAN', Index.SINGLES, 16)
    for i = 1, #flat, 2 do convert(flat[i], call('HGET', Index.SINGLES, flat[i])) end
    return
  end
  local workers, is_last = Jobs.next_of_scan(job, 'SSCAN', Workers.WORKERS, PAGE / 2)
  for _, worker in ipairs(workers) do call('UNLINK', stream(worker)) end
  spend(#workers)
  if not is_last then return end
  call('UNLINK', SHARED)
  remember('entry', math.max(recall('entry'), now()))
  if call('EXISTS', Demand.FAILURES) == 1 then remember('has_failures', 1) end
  return true
end

-- For an observer, which converts nothing: the agent and the record of each part.
function M.peek(listed)
  local found = {}
  for worker, agent, entry in string.gmatch(listed, PART) do
    local record = record_of(worker, entry)
    found[#found + 1] = record and {agent, record} or nil
  end
  return found
end
