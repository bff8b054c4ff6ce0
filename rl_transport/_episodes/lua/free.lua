-- Frees ascending numbers, stored or not, counting what was stored under `outcome`. Does nothing
-- if there has been a restart since `round`. A repeat finds nothing left to free.

if round ~= '' and round ~= state.round then return {'ok'} end
local numbers, stored = rest(), {}
local first = tonumber(numbers[1])
local last = first - 1
for i, listed in ipairs(in_pieces('HMGET', INDEX, numbers)) do
  local number = tonumber(numbers[i])
  if number > last + 1 then
    mark_freed(first, last)
    first = number
  end
  last = number
  if listed then
    stored[#stored + 1] = numbers[i]
    local worker, agent, entry, size, _, payload = string.match(listed, ONLY_PART)
    local is_simple = #state.needed == 1 and agent == state.needed[1]
    if is_simple then remove_entry(worker, entry, size, payload, outcome) end
    local parts = is_simple and NONE or parts_of(listed)
    local winner = not is_simple and whole(parts)
    for _, part in ipairs(parts) do
      local won = winner and winner[1].worker == part.worker
      remove_part(part, won and outcome or 'dropped_discarded')
      if not won or #parts > 1 then call('SREM', unfinished(part.worker), numbers[i]) end
    end
  end
end
mark_freed(first, last)
in_pieces('HDEL', INDEX, stored)
unwant(numbers)
make_room()
if state.short then wake('data') end -- another fetch may be waiting for one of these
return {'ok'}
