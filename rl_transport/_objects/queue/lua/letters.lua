-- Lists up to `most` of a group's dead letters, from the position `after` on. The reply's `after` is where the next
-- call continues, or nil at the end. Reads only.

local DeadLetters = require('queue.dead_letters')
local Items = require('queue.items')
local Stream = require('queue.stream')

local letters = call('ZRANGEBYSCORE', DeadLetters.DEAD_LETTERS, '(' .. args.after, '+inf', 'WITHSCORES',
  'LIMIT', 0, Items.page())
local ids = {}
for i = 1, #letters, 2 do
  local id, its_group = DeadLetters.parse_letter(letters[i])
  if its_group == args.group and #ids < args.most then ids[#ids + 1] = id end
end
return {'ok', letters[#letters] or false, Stream.picks_of(ids)}
