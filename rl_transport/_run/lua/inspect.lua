-- Reads an object's counters and settings and, if `with_waits` is set, what its handles are waiting for and what its
-- kind lists of its contents. A caller without a seat in the object, such as `status`, does not wait for the object's
-- jobs, so it may see counters from the middle of one. An object of an earlier format is not in the catalog, and
-- nothing is written to it.

local Entry = require('run.entry')
local Gate = require('run.gate')
local Hooks = require('kind.hooks')
local Presence = require('run.presence')
local Review = require('run.review')
local Seats = require('run.seats')
local Settings = require('run.settings')

local stats, is_current = {}, call('SISMEMBER', Seats.CATALOG, SCOPE) == 1
if is_current then
  Gate.allow_over_maxmemory()
  if not Review.catch_up() and ME ~= MEMBER then
    ARGV[5] = '' -- the time waited is counted when the call is repeated
    return {'behind', SCOPE}
  end
  Entry.conclude({})
  at_end.has_jobs = false
end
ARGV[5] = ''
if ME ~= MEMBER and call('EXISTS', OBJECT .. 'settings') == 0 and Presence.is_alive(MEMBER) then
  return {Entry.is_after_last_seat(string.match(ME, '%d+$')) and 'unopened' or 'unseated', ''}
end
if call('EXISTS', OBJECT .. 'settings', STATE) > 0 then
  if not is_current then Settings.gather_state() end
  counter('items') -- a lazy table must be filled before `pairs` sees anything in it
  for field, value in pairs(state) do
    local name = string.match(field, '^#(.*)$')
    if name then stats[#stats + 1], stats[#stats + 2] = name, value end
  end
  for name, value in pairs(Hooks.stats and Hooks.stats() or {}) do
    stats[#stats + 1], stats[#stats + 2] = name, int(value)
  end
  for field in pairs(changed_state) do changed_state[field] = nil end
end
local waits = args.with_waits == 1 and Hooks.waits and Hooks.waits() or {}
local contents = args.with_waits == 1 and Hooks.contents and Hooks.contents() or {}
return {'ok', int(now()), stats, call('HGETALL', OBJECT .. 'settings'), waits, contents, call('ZCARD', Presence.ALIVE)}
