-- Takes pairs of a page of priorities and an update to add to it. For each, replies with the update's number and
-- whether the page should be compacted. priorities.py explains them.

local Log = require('trajectories.log')
local Memory = require('trajectories.memory')

local LONG_LIST, LEAST_STEPS = 128, 256

local reply = {'ok'}
for i = REST, #ARGV, 2 do
  local page, update, number, is_long = ARGV[i], ARGV[i + 1], 0, false
  local steps = math.min((page + 1) * Log.PAGE_KEYS, recall('end')) - math.max(page * Log.PAGE_KEYS, recall('floor'))
  if steps > 0 then
    local length = call('RPUSH', Log.updates_of(tonumber(page)), update)
    local gained = call('HINCRBY', Log.PAGE_BYTES, page, #update)
    is_long = length > LONG_LIST or gained > Memory.UPDATE_BYTES * math.max(steps, LEAST_STEPS)
    number = call('HINCRBY', Log.PAGES, page, 1)
    Log.note_priority(args.top)
  end
  reply[#reply + 1], reply[#reply + 2] = int(number), is_long and 1 or 0
end
remember('updates', math.max(now(), recall('updates') + 1))
Log.evict()
return reply
