-- One episode, with a part for each agent. Without a key, the lowest of the first thousand found.

local Parts = require('episodes.parts')
local Upgrading = require('episodes.upgrading')

local number = args.key ~= '' and pad(args.key)
local found = not number and call('HSCAN', Parts.INDEX, 0, 'COUNT', 1000)[2] or {}
for i = 1, #found, 2 do
  if not number or found[i] < number then number = found[i] end
end
local listed = number and call('HGET', Parts.INDEX, number) or ''
local parts = Upgrading.peek(listed)
for _, part in ipairs(#parts == 0 and Parts.parts_of(listed) or {}) do
  local record, position = unpack(Parts.picks_of({number}, {part}))
  parts[#parts + 1] = record and {part.agent, record, position} or nil
end
return {'ok', number, parts}
