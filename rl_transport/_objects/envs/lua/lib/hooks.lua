-- What the scripts that all objects share need to know of an environment pool.

local Ending = require('delivery.ending')
local Jobs = require('run.jobs')
local Mail = require('envs.mail')
local Members = require('run.members')
local Payloads = require('payload.payloads')
local Seats = require('run.seats')
local M = ...

function M.modules_with_jobs() return {Mail} end

function M.on_left(id, seat)
  if seat.role == 'pool' then
    if seat.state == 'closed' and state.pool == id then
      Mail.discard_mail('pool')
      Ending.finish(seat.ended)
      remember('pool', '')
      call('UNLINK', Mail.ROSTER) -- its servers are about to end, so the next pool must not count on them
    end
    return false
  end
  Mail.discard_mail(id)
  call('SREM', Mail.SILENT, id)
  local job = Mail.job_for_server(id, seat)
  job.ending = seat.ended .. ' ' .. seat.state .. '\n' .. seat.error
  Jobs.start_job('note_departure', Mail.note_departure_step, job)
  return false
end

function M.on_silence(id, seat, is_silent_now)
  if seat.role == 'server' then call(is_silent_now and 'SADD' or 'SREM', Mail.SILENT, id) end
end

-- Some of the servers that have a request, each with the time at which it was sent.
function M.waits()
  local waits = {}
  for _, seat in ipairs(call('SSCAN', OBJECT .. 'seats', 0, 'COUNT', Payloads.records_in_a_page())[2]) do
    local sent = Mail.parse_message(call('LINDEX', Mail.mailbox(seat), 0) or '')
    if sent then waits[#waits + 1] = {'for', 'reply', 'since', sent, 'ids', Seats.seat_field(seat, 'ids')} end
  end
  return waits
end

function M.on_open(seat, previous)
  if seat.role == 'server' then
    local job = Mail.job_for_server(ME, seat)
    job.returns = previous ~= ''
    Jobs.start_job('enlist', Mail.enlist_step, job)
    return job.is_refused and {'unseated'}
  end
  -- A newer pool takes over at once. One that was taken for dead comes back only if none has.
  local earlier = state.pool
  if earlier and Mail.is_open(earlier) then
    if previous ~= '' then return {'unseated'} end
    Members.end_seat(earlier, 'displaced', '', now())
  end
  if previous == '' then Mail.discard_mail('pool') end
  remember('pool', ME)
end
