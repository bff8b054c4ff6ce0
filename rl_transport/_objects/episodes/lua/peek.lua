-- One episode, with a part for each agent. Without a key, the lowest of the first thousand found.

local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Upgrading = require('episodes.upgrading')

local number = args.key ~= '' and pad(args.key)
local cursor, seen = not number and '0', 0
while cursor do
  local following, found = Index.scan(cursor)
  for _, each in ipairs(found) do
    if not number or each < number then number = each end
  end
  seen = seen + #found
  cursor = seen < 1000 and following ~= '0' and following
end
local listed = number and Index.listed_at(number) or ''
local parts = Upgrading.peek(listed)
for _, part in ipairs(#parts == 0 and Parts.parts_of(listed) or {}) do
  local record, position = unpack(Parts.picks_of({number}, {part}))
  parts[#parts + 1] = record and {part.agent, record, position} or nil
end
return {'ok', number, parts}
