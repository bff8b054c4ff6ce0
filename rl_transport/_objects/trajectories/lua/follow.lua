-- Reads one page of the log after the entry `cursor`, and the state of the buffer. The layout comes too unless its
-- version is still `layout`, and so do the numbers of the pages of priorities unless theirs is still `updates`.
-- "rebuild" means that the server has lost the cursor's entry. The caller has drawn `sampled` so far, of which it has
-- `reported` some before. A repeat changes nothing.

local Log = require('trajectories.log')

-- A page takes a round trip, so it must hold more than thousands of writers add in that time. Inline bytes cost the
-- script more than payloads do, which the caller reads by itself.
local MOST_ENTRIES, MOST_BYTES, MOST_INLINE_BYTES, AT_ONCE = 3072, 16 * 1048576, 4 * 1048576, 256

local function entries_after(cursor)
  local entries, steps, bytes, inline_bytes = {}, 0, 0, 0
  while cursor ~= state.last and #entries < MOST_ENTRIES do
    local found = call('XRANGE', Log.LOG, cursor ~= '' and '(' .. cursor or '-', '+', 'COUNT', AT_ONCE)
    if #found == 0 then break end
    for _, entry in ipairs(found) do
      local facts, record = entry[2][2], entry[2][4]
      local _, its_steps, size = Log.parse_facts(facts)
      entries[#entries + 1], cursor = {entry[1], facts, record}, entry[1]
      steps, bytes, inline_bytes = steps + its_steps, bytes + size, inline_bytes + #record
      if steps >= args.most_steps or bytes > MOST_BYTES or inline_bytes > MOST_INLINE_BYTES then return entries end
    end
  end
  return entries
end

if args.sampled > args.reported then
  local key = PREFIX .. 'seat:' .. ME
  count('sampled', math.max(0, args.sampled - math.max(args.reported, tonumber(call('HGET', key, 'sampled') or 0))))
  call('HSET', key, 'sampled', int(args.sampled))
end

local is_stored = tonumber(string.match(args.cursor, '^%d+') or 0) > recall('floor')
if is_stored and args.cursor ~= state.last and #call('XRANGE', Log.LOG, args.cursor, args.cursor) == 0 then
  return {'rebuild'}
end
local entries = entries_after(args.cursor)
local has_more = #entries > 0 and entries[#entries][1] ~= state.last
local layout, updates = state.layout or '0', state.updates or '0'
return {'ok', entries, has_more and 1 or 0, state.last or '', int(recall('floor')), int(recall('end')),
  int(counter('items')), int(counter('dropped_discarded')), call('HGETALL', OBJECT .. 'settings'),
  layout, layout ~= args.layout and Log.stored_layout() or '',
  updates, updates ~= args.updates and call('HGETALL', Log.PAGES) or {}}
