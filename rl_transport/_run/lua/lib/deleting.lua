-- The job that deletes one object. Until it has ended, nobody can open another of the same name.

local Jobs = require('run.jobs')
local Ledger = require('payload.ledger')
local Seats = require('run.seats')
local M = ...

local function unseat_some()
  local seats = call('SPOP', OBJECT .. 'seats', PAGE / 4)
  for _, seat in ipairs(seats) do
    local member = PREFIX .. 'member:' .. member_of(seat)
    call('SREM', member .. ':seats', seat)
    call('SREM', member .. ':ending', seat)
    call('DEL', PREFIX .. 'seat:' .. seat)
  end
  spend(4 * #seats)
  return #seats == 0
end

function M.delete_step(job)
  if not job.is_unseated then
    job.is_unseated = unseat_some()
    if job.is_unseated then Ledger.free_all() end
    return
  end
  -- Names are escaped, so none has a character that is special in a pattern.
  local page, doomed = call('SCAN', job.cursor or '0', 'MATCH', OBJECT .. '*', 'COUNT', 4 * PAGE), {}
  for _, key in ipairs(page[2]) do doomed[#doomed + 1] = key ~= Jobs.JOBS and key or nil end
  in_pieces('UNLINK', KEYS[2], doomed)
  spend(PAGE / 2)
  job.cursor = page[1]
  -- Whatever this script would save at its end would bring keys back.
  ARGV[5] = ''
  for name in pairs(counts) do counts[name] = nil end
  for field in pairs(changed_state) do changed_state[field] = nil end
  if job.cursor ~= '0' then return end
  call('SREM', Seats.CATALOG, SCOPE)
  wake('data')
  wake('room')
  return {'ok'}
end
