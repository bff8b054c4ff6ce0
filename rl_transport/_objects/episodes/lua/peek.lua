-- One episode, with a part for each agent. Without a key, the lowest of the first thousand found.

local Parts = require('episodes.parts')

local number = args.key ~= '' and pad(args.key)
local found = not number and call('HSCAN', Parts.INDEX, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  if not number or found[i] < number then number = found[i] end
end
local parts, listed = number and Parts.stored_parts(number) or {}, {}
for i, record in ipairs(Parts.records_of(parts)) do listed[#listed + 1] = record and {parts[i].agent, record} or nil end
return {'ok', number, listed}
