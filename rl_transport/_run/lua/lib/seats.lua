-- A seat is one handle's place in an object. It is a hash that lasts no longer than its member.

local M = ...

M.CATALOG = PREFIX .. 'scopes' -- those of the run's objects
M.EARLIER_CATALOGS = {PREFIX .. 'objects', PREFIX .. 'catalog'} -- of formats 1 and 2

function M.seat_field(seat, field) return call('HGET', PREFIX .. 'seat:' .. seat, field) end

-- Tells status what the caller waits for. A wait asks again each second, so status ignores old notes.
-- `...` are more fields for the seat.
function M.note_wait(what, ...) call('HSET', PREFIX .. 'seat:' .. ME, 'wait', int(now()) .. ' ' .. what, ...) end

function M.forget_seat(seat)
  call('DEL', PREFIX .. 'seat:' .. seat)
  call('SREM', OBJECT .. 'seats', seat)
end

-- Writers choose their carrier for the readers that they know of, so each change is numbered.
function M.set_reading(object, seat, is_reading)
  if call(is_reading and 'SADD' or 'SREM', object .. 'readers', seat) == 0 then return end
  local version = call('HINCRBY', object .. 'state', 'readers_version', 1)
  if object == OBJECT then state.readers_version = int(version) end
end
