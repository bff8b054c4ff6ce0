-- Reads up to one page of the items after the key `after`, and up to the key `last`, by default the newest. `listed`
-- has each as key:priority:uses. Reads only.

local Items = require('replay.items')
local Payloads = require('payload.payloads')

args.last = args.last or recall('last')
local most = math.min(args.size, Payloads.records_in_a_page())
local keys = call('ZRANGEBYSCORE', Items.AGES, '(' .. int(args.after), int(args.last), 'LIMIT', 0, most)
local listed = {}
for i, key in ipairs(keys) do
  local item = Items.item_at(key)
  listed[i] = key .. ':' .. item.priority .. ':' .. item.uses
end
return {'ok', args.last, listed, in_pieces('HMGET', Items.RECORDS, keys)}
