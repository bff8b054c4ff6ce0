-- The parts that the short paths of write scripts share.
--
-- A short path stores one entry in the common case, at a third of the general script's cost. It runs
-- before the prelude and cannot use it. In any other case it returns nothing, before its first write,
-- and the general script goes on. tests/payload/test_short_paths.py checks that both do the same.

local M = ...
local call = redis.call
local PREFIX = string.sub(KEYS[1], 1, -4)
local OBJECT, MEMBER_KEY = PREFIX .. ARGV[1], PREFIX .. 'member:' .. string.sub(ARGV[2], 1, 20)
local lane, serial, confirmed = string.match(ARGV[3], '^(%d+) (%d+) (%d+) ')
local size, location = ARGV[REST], ARGV[REST + 1]
local calls, via, items, bytes, produced, by_carrier
M.PREFIX, M.OBJECT = PREFIX, OBJECT

-- Makes the checks of entry.lua and payloads.lua, and those of the budget. An object that keeps items after it has
-- counted them as consumed names a hash, `listing`, that has a field for each stored item.
function M.is_common(readers_version, largest_record, max_items, max_bytes, listing)
  if location == '?' or ARGV[5] ~= '' or not max_bytes then return false end
  if location == '-' and size + 0 > (largest_record or 4096) + 0 then return false end
  if args.readers_version ~= '' and args.readers_version ~= (readers_version or '0') then return false end
  -- The names of several chunks together name no key, so those are left to the general script too.
  if args.sent_along ~= '' and call('EXISTS', args.sent_along) == 0 then return false end
  local last_call
  last_call, calls = unpack(call('HMGET', MEMBER_KEY .. ':lanes', lane, 'calls'))
  via = location == '-' and 'via_inline' or 'via_' .. string.match(location, '^%a+')
  local kept_bytes
  items, bytes, produced, by_carrier, kept_bytes =
    unpack(call('HMGET', OBJECT .. 'stats', 'items', 'bytes', 'produced', via, 'kept_bytes'))
  -- Never less than budget.lua charges for bookkeeping, so that the general script decides near the limit.
  local bookkeeping = 512 * ((kept_bytes or '0') == '0' and (items or 0) or call('HLEN', listing))
  return calls and calls + 0 >= confirmed + 0 and string.match(last_call or '0', '^%d+') + 0 < serial + 0
    and (items or 0) + 1 <= (tonumber(max_items) or math.huge) and (bytes or 0) + bookkeeping + size <= max_bytes + 0
    and call('SISMEMBER', MEMBER_KEY .. ':seats', ARGV[2]) == 1
    and call('EXISTS', OBJECT .. 'left', OBJECT .. 'silences', OBJECT .. 'jobs') == 0
end

-- As in the prelude.
function M.now()
  local time, stored = call('TIME'), call('HMGET', KEYS[1], 'skew', 'latest')
  return math.max(time[1] * 1000000 + time[2] + (stored[1] or 0), (stored[2] or 0) + 1)
end

-- Enters the payload in the ledger, and returns its id.
function M.adopt()
  if location == '-' then return '-' end
  local id, writer, area = string.match(location, '^%a+:([^:]+):%d+:(%x+):(%d+):')
  call('HSET', PREFIX .. 'payloads', id, location)
  call('SADD', OBJECT .. 'payloads', id)
  if via ~= 'via_redis' then call('HINCRBY', PREFIX .. 'areas', writer .. '-' .. area, '1') end
  return id
end

-- Counts the item, keeps `words` for a repeat, and returns the reply.
function M.reply(words)
  local format, freed = string.format, {}
  call('HSET', OBJECT .. 'stats', 'items', format('%d', (items or 0) + 1), 'bytes', format('%d', (bytes or 0) + size),
    'produced', format('%d', (produced or 0) + 1), via, format('%d', (by_carrier or 0) + 1))
  call('HSET', MEMBER_KEY .. ':lanes', lane, serial .. ' ' .. words, 'calls', format('%d', calls + 1))
  if args.reclaimed ~= '' then
    local key = MEMBER_KEY .. ':freed'
    local position = args.reclaimed ~= '-' and call('LPOS', key, args.reclaimed, 'MAXLEN', '1024')
    if position then call('LTRIM', key, position + 1, '-1') end
    freed = call('LRANGE', key, '0', '1023')
  end
  return {'once', words, freed, 0}
end
