-- Gives a handle its seat in an object, which is created if it is new. A repeat changes nothing. `previous` is the seat
-- that the same handle had before its process forked or was wrongly taken for dead. "unseated" means that another
-- handle has taken that place since. `last_seat` is the highest serial of the seats that the member has been given.

local Entry = require('run.entry')
local Gate = require('run.gate')
local Hooks = require('kind.hooks')
local Jobs = require('run.jobs')
local Presence = require('run.presence')
local Review = require('run.review')
local Seats = require('run.seats')
local Settings = require('run.settings')

if not Presence.is_alive(MEMBER) then return {'fenced'} end
if Entry.is_after_last_seat(args.last_seat) then return {'unopened'} end
Gate.allow_over_maxmemory()
local key = PREFIX .. 'seat:' .. ME
if call('EXISTS', key) == 0 then
  if call('EXISTS', Jobs.JOBS) == 1 then return {'behind', SCOPE} end
  local refused = Settings.merge_settings(cjson.decode(args.settings))
  if refused then return refused end
  call('SADD', Seats.CATALOG, SCOPE)
  -- Opening may displace another seat, so this script must have some work left for ending that one.
  if not Review.catch_up() or work_left <= 16 then return {'behind', SCOPE} end
  local seat = cjson.decode(args.fields)
  seat.object, seat.state, seat.opened = SCOPE, 'open', seat.opened or int(now())
  note_time()
  call('HSETNX', OBJECT .. 'settings', ':born', int(now()))
  seat.born = call('HGET', OBJECT .. 'settings', ':born')
  refused = Hooks.on_open and Hooks.on_open(seat, args.previous, args.forked == 1)
  if refused then return refused end
  for field, value in pairs(seat) do call('HSET', key, field, value) end
  call('SADD', OBJECT .. 'seats', ME)
  call('SADD', PREFIX .. 'member:' .. MEMBER .. ':seats', ME)
  local serial = string.match(ME, '%d+$')
  if Entry.is_after_last_seat(serial) then call('HSET', PREFIX .. 'member:' .. MEMBER, 'last_seat', serial) end
  if args.reads == 1 then Seats.set_reading(OBJECT, ME, true) end
end
return {'ok', call('HGETALL', key)}
