-- Tells a reader what has become of the locations that it could not read, and asks a member that
-- can reach them to move them into Redis. A repeat asks the same member again.
-- ok <for each: freed | lost | moving | its new location>

local function mover_for(carrier, holder)
  if is_alive(holder) then return holder end
  local host = string.sub(holder, 1, 8)
  if carrier == 'shm' and host ~= string.sub(MEMBER, 1, 8) then
    return call('SRANDMEMBER', PREFIX .. 'host:' .. host)
  end
end

local function fate(tried)
  local carrier, id, _, holder = parse_location(tried)
  local location = call('HGET', LEDGER, id)
  if location ~= tried then return location or 'freed' end
  local mover = carrier ~= 'redis' and mover_for(carrier, holder)
  if not mover then return 'lost' end
  if call('SADD', PREFIX .. 'member:' .. mover .. ':moves', tried .. ' ' .. ARGV[1]) == 1 then
    call('HINCRBY', RUN, 'news', 1)
    call('SPUBLISH', PREFIX .. 'member:' .. mover, '')
  end
  return 'moving'
end

local fates = {}
for i, tried in ipairs(rest()) do fates[i] = fate(tried) end
return {'ok', fates}
