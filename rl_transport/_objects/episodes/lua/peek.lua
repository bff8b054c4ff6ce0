-- One episode, with a part for each agent. Without a key, the lowest of the first thousand or so that are found.

local Index = require('episodes.index')
local Parts = require('episodes.parts')
local Upgrading = require('episodes.upgrading')

local number = args.key ~= '' and pad(args.key)
for _, cursor in ipairs(number and {} or Index.FIRST_CURSORS) do
  for _, found in ipairs((select(2, Index.scan(cursor)))) do
    if not number or found < number then number = found end
  end
end
local listed = number and Index.listed_at(number) or ''
local parts = Upgrading.peek(listed)
for _, part in ipairs(#parts == 0 and Parts.parts_of(listed) or {}) do
  local record, position = unpack(Parts.picks_of({number}, {part}))
  parts[#parts + 1] = record and {part.agent, record, position} or nil
end
return {'ok', number, parts}
