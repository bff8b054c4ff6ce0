-- The short path of publish.lua: one record takes the place of the oldest, which nobody is reading. That one is inline,
-- or lies in a slot of the caller's.

if #ARGV ~= REST + 3 then return end
local Short = require('payload.short_write')
local call, format, PREFIX, OBJECT = redis.call, string.format, Short.PREFIX, Short.OBJECT

local keep, delta = unpack(call('HMGET', OBJECT .. 'settings', 'keep', 'delta'))
local last, last_label, readers_version = unpack(call('HMGET', OBJECT .. 'state', 'serial', 'label', 'readers_version'))
if not last or delta ~= 'false' or call('ZCARD', OBJECT .. 'order') ~= keep + 0
  or not Short.is_common(readers_version, math.huge, nil, math.huge) then return end
local old, member = call('ZRANGE', OBJECT .. 'order', '0', '0')[1], string.sub(ARGV[2], 1, 20)
local old_label, old_size, payload = string.match(call('HGET', OBJECT .. 'versions', old), '^(%S+) (%d+) (%S+)$')
if not payload or call('HEXISTS', OBJECT .. 'pins', old) == 1 then return end
local area = payload ~= '-'
  and string.match(call('HGET', PREFIX .. 'payloads', payload) or '', '^shm:[^:]+:%d+:' .. member .. ':(%d+):')
if payload ~= '-' and not area then return end

local serial = format('%d', math.max(Short.now(), last + 2))
local label = ARGV[REST + 3] ~= '' and ARGV[REST + 3] or format('%d', last_label + 1)
call('HSET', OBJECT .. 'records', serial, ARGV[REST + 2]) -- as the first write, this is refused over maxmemory
call('HSET', OBJECT .. 'versions', serial, label .. ' ' .. ARGV[REST] .. ' ' .. Short.adopt())
call('HSET', OBJECT .. 'state', 'serial', serial, 'label', label)
call('ZADD', OBJECT .. 'order', serial, serial)
call('ZADD', OBJECT .. 'labels', '0', label .. ' ' .. serial)

call('ZREM', OBJECT .. 'order', old)
call('ZREM', OBJECT .. 'labels', old_label .. ' ' .. old)
call('HDEL', OBJECT .. 'versions', old)
call('HDEL', OBJECT .. 'records', old)
call('HDEL', OBJECT .. 'ordinals', old)
if area then
  local file = member .. '-' .. area
  call('SREM', OBJECT .. 'payloads', payload)
  call('HDEL', PREFIX .. 'payloads', payload)
  if call('HINCRBY', PREFIX .. 'areas', file, '-1') <= 0 then call('HDEL', PREFIX .. 'areas', file) end
  call('RPUSH', PREFIX .. 'member:' .. member .. ':freed', payload)
end
call('SPUBLISH', OBJECT .. 'data', '')
local reply = Short.reply('ok 1 ' .. label .. ' ' .. serial)
call('HINCRBY', OBJECT .. 'stats', 'items', '-1')
call('HINCRBY', OBJECT .. 'stats', 'bytes', '-' .. old_size)
call('HINCRBY', OBJECT .. 'stats', 'consumed', '1')
return reply
