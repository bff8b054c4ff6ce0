-- One episode, with a part for each agent. Without a key, the lowest of the first thousand found.

local number = key ~= '' and pad(key)
local found = not number and call('HSCAN', INDEX, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  if not number or found[i] < number then number = found[i] end
end
local parts = {}
for _, part in ipairs(number and stored_parts(number) or {}) do
  local stored = call('XRANGE', stream(part.worker), part.entry, part.entry)[1]
  if stored then parts[#parts + 1] = {part.agent, stored[2][2]} end
end
return {number, parts}
