-- The short path of put.lua: one item that has room, from a known writer, in a queue without pacing.

if #ARGV ~= REST + 4 then return end
local Short = require('payload.short_write')
local call, OBJECT, STATE, FACTS = redis.call, Short.OBJECT, Short.OBJECT .. 'state', Short.OBJECT .. 'facts'

local max_items, max_bytes, max_waiting, max_lag =
  unpack(call('HMGET', OBJECT .. 'settings', 'max_items', 'max_bytes', 'max_waiting', 'max_lag'))
local last, groups, readers_version, largest_record, finished_at, finished, is_full, has_blocked = unpack(call(
  'HMGET', STATE,
  'last', 'groups', 'readers_version', 'largest_record', 'finished_at', 'finished', 'is_full', 'has_blocked'))
if finished_at or finished or is_full or has_blocked or max_waiting ~= 'null' or max_lag ~= 'null'
  or ARGV[REST + 4] ~= '' or not Short.is_common(readers_version, largest_record, max_items, max_bytes, FACTS)
  or call('HEXISTS', OBJECT .. 'writers', ARGV[2]) == 0 then return end

local id = string.format('%d', (last or 0) + 1)
call('XADD', OBJECT .. 'stream', id, 'r', ARGV[REST + 2]) -- as the first write, this is refused over maxmemory
call('HSET', FACTS, id,
  string.format('%s %s %s %d', ARGV[REST], Short.adopt(), ARGV[REST + 3], Short.now()))
call('HSET', STATE, 'last', id)
for group in string.gmatch(groups or '', '%S+') do
  local waiting, wanted = call('HINCRBY', STATE, 'waiting ' .. group, '1'), call('HGET', STATE, 'wake_at ' .. group)
  if wanted and waiting >= wanted + 0 then
    call('HDEL', STATE, 'wake_at ' .. group)
    call('SPUBLISH', OBJECT .. 'data:' .. group, '')
  end
end
return Short.reply('ok 1 0')
