-- Tells a caller of the servers, unless their `version` is the one `known` to it, and of their `failures` if none is
-- left. rest() has shares, which are the hashes of keys. Each belongs to one server for as long as that lives, and the
-- reply names it. A new share goes to the server that has the fewest. `waits` counts the calls that have no server.

local Ends = require('channel.ends')
local Seats = require('run.seats')
local Writers = require('delivery.writers')

local SHARES = OBJECT .. 'shares' -- share -> its server's seat

local version, flat, silent = state.roster or '0', call('HGETALL', Ends.SERVERS), call('SMEMBERS', Ends.SILENT)
local failures = #flat == 0 and args.waits > 0 and Writers.failures_since(args.opened) or {}
if #flat == 0 and args.waits > 0 then Seats.note_wait('server') end

local shares, owners = rest(), {}
if #shares > 0 and #flat > 0 then
  local loads, is_silent, changed = {}, {}, {}
  for i = 1, #flat, 2 do loads[flat[i]] = tonumber(Seats.seat_field(flat[i], 'shares') or 0) end
  for _, seat in ipairs(#silent * 2 < #flat and silent or {}) do is_silent[seat] = true end
  owners = in_pieces('HMGET', SHARES, shares)
  for i, owner in ipairs(owners) do
    if not loads[owner or ''] then
      owner = nil
      for seat, load in pairs(loads) do
        if not is_silent[seat] and (not owner or load < loads[owner]) then owner = seat end
      end
      owners[i], loads[owner], changed[owner] = owner, loads[owner] + 1, true
      call('HSET', SHARES, shares[i], owner)
    end
  end
  for seat in pairs(changed) do call('HSET', PREFIX .. 'seat:' .. seat, 'shares', loads[seat]) end
end
return {'ok', version, version ~= args.known and flat, silent, failures, owners}
