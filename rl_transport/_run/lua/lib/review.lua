-- How an object catches up with its stored jobs, and with seats that have ended or fallen silent.

local Deleting = require('run.deleting')
local Entry = require('run.entry')
local Gate = require('run.gate')
local Hooks = require('kind.hooks')
local Jobs = require('run.jobs')
local Launches = require('run.launches')
local Presence = require('run.presence')
local Seats = require('run.seats')
local Settings = require('run.settings')
local M = ...

-- An ending that belongs to an earlier launch is no news to anyone in this one, so it is dated back to that.
local function date_ending(member, seat)
  seat.is_earlier = Launches.ended_earlier(member, seat)
  if seat.is_earlier then seat.ended = Launches.latest.earlier_last_seen end
end

-- The jobs that every kind of object has. Those that were left to it may find that it has been deleted since.
local steps = {}
function steps.delete(job) return Deleting.delete_step(job) end

-- The hook converts a page of whatever it finds in an earlier format. It may be run again once it is done.
function steps.upgrade(job)
  Settings.gather_state()
  call('UNLINK', OBJECT .. 'stats')
  return not Hooks.upgrade or Hooks.upgrade(job)
end

-- The hook gets the job, and a test of whether a signature is the earlier launch's. It returns whether it is done.
function steps.undo_launch(job)
  if call('EXISTS', OBJECT .. 'settings') == 0 then return true end
  local function is_earlier(signature) return Launches.belonged(signature, job.began, job.last_seen) end
  Settings.forget_naming(is_earlier)
  return not Hooks.undo_launch or Hooks.undo_launch(job, is_earlier)
end

function steps.former_writer_failed(job)
  date_ending(job.member, job)
  if call('EXISTS', OBJECT .. 'settings') == 1 and not job.is_earlier then Hooks.on_former_writer_failed(job) end
  return true
end

local function step_of(job)
  if steps[job.name] then return steps[job.name] end
  for _, module in ipairs(Hooks.modules_with_jobs()) do
    if module[job.name .. '_step'] then return module[job.name .. '_step'] end
  end
end

-- Goes on with the stored jobs, each in the name of its caller.
local function continue_jobs()
  local me = ME
  while true do
    local stored = call('LINDEX', Jobs.JOBS, 0)
    if at_end.has_jobs and not stored then call('SREM', Jobs.WORKING, SCOPE) end
    at_end.has_jobs = stored and true
    if not stored or work_left <= 0 then break end
    local job = cjson.decode(stored)
    ME = job.caller
    local result = Jobs.work_on(job, step_of(job))
    if result then call('LPOP', Jobs.JOBS) else call('LSET', Jobs.JOBS, 0, cjson.encode(job)) end
    local lanes = PREFIX .. 'member:' .. member_of(job.caller) .. ':lanes'
    if result and job.lane and call('HGET', lanes, job.lane) == job.serial .. ' pending' then
      call('HSET', lanes, job.lane, job.serial .. ' ' .. table.concat(result, ' '))
    end
  end
  ME = me
end

-- Does one page of that work. Returns whether the object has caught up.
function M.catch_up()
  Entry.collect_garbage()
  continue_jobs()
  if Hooks.on_review and call('EXISTS', OBJECT .. 'settings') == 1 then Hooks.on_review() end
  while work_left > 0 and not at_end.has_jobs do
    local id = call('LPOP', OBJECT .. 'left')
    local has_left = id
    id = id or call('SPOP', OBJECT .. 'silences')
    if not id then return true end
    local seat = hash(PREFIX .. 'seat:' .. id)
    spend(4)
    if has_left then
      date_ending(member_of(id), seat)
      local keeps_seat = Hooks.on_left(id, seat)
      if not keeps_seat then Seats.forget_seat(id) end
    elseif seat.state == 'open' and Hooks.on_silence then
      Hooks.on_silence(id, seat, Presence.is_silent(member_of(id)))
    end
  end
  return not Gate.is_behind()
end
