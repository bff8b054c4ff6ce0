-- What the scripts that all objects share need to know of a service. Its servers count as its writers.

local Ends = require('channel.ends')
local Seats = require('run.seats')
local Writers = require('delivery.writers')
local M = ...

M.undo_launch, M.on_former_writer_failed = Writers.undo_launch, Writers.former_writer_failed

function M.modules_with_jobs() return {} end

function M.on_left(id, seat)
  Writers.writer_left(id, seat)
  Ends.end_left(id)
end

function M.on_silence(id, _, is_silent_now) Ends.note_silence(id, is_silent_now) end

function M.stats()
  local servers, unanswered = call('HKEYS', Ends.SERVERS), 0
  for _, seat in ipairs(servers) do unanswered = unanswered + (Seats.seat_field(seat, 'unanswered') or 0) end
  return {servers = #servers, unanswered = unanswered, failed = counter('failed'), batches = counter('batches')}
end
