-- Drops an episode whose bytes are lost or damaged, and requests it again from any worker. It does nothing unless
-- `record` is still one of the episode's records, so a repeat is harmless.

local Budget = require('delivery.budget')
local Demand = require('episodes.demand')
local Parts = require('episodes.parts')

local set = Parts.whole(Parts.stored_parts(args.number)) or {}
for _, part in ipairs(set) do
  if (Parts.picks_of({args.number}, {part})[1] or '') == args.record then
    Parts.remove_parts(args.number, part.worker, true, args.outcome)
    for _, each in ipairs(set) do -- a worker that numbers its own episodes comes back to this one
      local field = each.worker .. ' ' .. each.agent
      if tonumber(call('HGET', Parts.CURSORS, field) or 0) > tonumber(args.number) then
        call('HSET', Parts.CURSORS, field, int(tonumber(args.number)))
      end
    end
    Demand.offer(args.number, Demand.ANYONE)
    Budget.make_room()
    break
  end
end
return {'ok'}
