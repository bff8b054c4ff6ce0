-- The short path of store.lua: one episode of the only agent, which has room and a number that is new.

if #ARGV ~= REST + 5 or args.counts_itself == 1 then return end
local Short = require('payload.short_write')
local call, format, OBJECT, STATE = redis.call, string.format, Short.OBJECT, Short.OBJECT .. 'state'
local size, _, record, number, origin, steps = unpack(ARGV, REST)

local num_workers, max_bytes = unpack(call('HMGET', OBJECT .. 'settings', 'num_workers', 'max_bytes'))
local round, needed, short, entry, readers_version, largest_record, finished_at, has_blocked = unpack(call('HMGET',
  STATE, 'round', 'needed', 'short', 'entry', 'readers_version', 'largest_record', 'finished_at', 'has_blocked'))
if needed ~= args.agent or has_blocked or (finished_at and finished_at + 0 >= args.opened)
  or not Short.is_common(readers_version, largest_record, nil, max_bytes) then return end
local numbering, publisher = (round or '0') .. '/' .. num_workers, args.worker .. ' ' .. args.agent
if (origin ~= '' and origin ~= 'c' .. numbering) or args.worker + 0 >= num_workers + 0 then return end

local is_own = number == ''
if is_own then
  local cursor = call('HGET', OBJECT .. 'cursors', publisher) or 0
  number = format('%015d', cursor + (args.worker - cursor) % num_workers)
end
local freed_from = call('ZRANGEBYSCORE', OBJECT .. 'freed', number, '+inf', 'LIMIT', '0', '1')[1]
if (freed_from and freed_from + 0 <= number + 0) or call('HEXISTS', OBJECT .. 'index', number) == 1 then return end

local now = Short.now()
entry = format('%d', math.max(now, (entry or 0) + 1))
call('XADD', OBJECT .. 'stream:' .. args.worker, entry, 'r', record) -- as the first write, refused over maxmemory
call('HSET', OBJECT .. 'index', number, format('%s %s-0 %s %s %s;', publisher, entry, size, steps, Short.adopt()))
call('HSET', STATE, 'entry', entry)
local following = is_own and format('%d', number + num_workers) or '-'
if is_own then
  call('HSET', OBJECT .. 'cursors', publisher, following)
else
  call('ZADD', OBJECT .. 'named', 'GT', number, format('%d', number % num_workers))
end
if args.helps == 0 then call('SREM', OBJECT .. 'helpers', publisher) end
if call('ZREM', OBJECT .. 'wanted', number) == 1 then
  call('HDEL', OBJECT .. 'failures', number)
  if call('ZREM', OBJECT .. 'awaited', number) == 1 and short and call('HINCRBY', STATE, 'short', '-1') <= 0 then
    call('HDEL', STATE, 'short')
    call('SPUBLISH', OBJECT .. 'data', '')
  end
end

local seat = Short.PREFIX .. 'seat:' .. ARGV[2]
local began, usual = unpack(call('HMGET', seat, 'began', 'usual'))
local took = math.max(0, now - (began or args.opened))
call('HSET', seat, 'last', number, 'began', format('%d', now), 'usual', format('%d', (3 * (usual or took) + took) / 4))
return Short.reply(format('ok 1 %s %s %s 0 0 -1', number, following, numbering))
