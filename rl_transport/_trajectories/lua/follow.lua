-- Reads one page of the log after the entry `cursor`, and the state of the buffer. The numbers of the pages of
-- priorities come too, unless their count is still `updates`. "rebuild" means that the server has lost the cursor's
-- entry. The caller has drawn `sampled` so far, of which it has `reported` some before. A repeat changes nothing.

local Log = require('trajectories.log')

local MOST_ENTRIES, MOST_BYTES = 256, 8 * 1048576

if args.sampled > args.reported then
  local key = PREFIX .. 'seat:' .. ME
  count('sampled', math.max(0, args.sampled - math.max(args.reported, tonumber(call('HGET', key, 'sampled') or 0))))
  call('HSET', key, 'sampled', int(args.sampled))
end

local entries, has_more = {}, false
if args.cursor ~= (state.last or '') then
  local is_stored = tonumber(string.match(args.cursor, '^%d+') or 0) > recall('floor')
  local found = call('XRANGE', Log.LOG, args.cursor ~= '' and args.cursor or '-', '+', 'COUNT', MOST_ENTRIES)
  local has_cursor = found[1] and found[1][1] == args.cursor
  if is_stored and not has_cursor then return {'rebuild'} end
  local bytes = 0
  for i = has_cursor and 2 or 1, #found do
    if bytes > MOST_BYTES then break end
    local facts = found[i][2][2]
    entries[#entries + 1], bytes = {found[i][1], facts, found[i][2][4]}, bytes + select(3, Log.parse_facts(facts))
  end
  has_more = #entries > 0 and entries[#entries][1] ~= state.last
end
local updates = state.updates or '0'
return {'ok', entries, has_more and 1 or 0, int(recall('floor')), int(recall('end')), int(counter('items')),
  call('HGETALL', OBJECT .. 'settings'), args.has_layout == 0 and Log.stored_layout() or '',
  updates, updates ~= args.updates and call('HGETALL', Log.PAGES) or {}}
