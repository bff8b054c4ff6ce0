-- Finds out whether a call whose reply never came has run, and makes sure that it cannot run later.
-- ran <its reply> | void | unknown (the member's lanes are gone). A repeat gives the same answer.

local lanes = PREFIX .. 'member:' .. ME .. ':lanes'
local stored = call('HMGET', lanes, lane, 'calls')
if not stored[2] then return {'unknown'} end
local last, words = string.match(stored[1] or '0 ', '^(%d+) (.*)$')
if tonumber(last) == serial then return {'ran', words} end
allow_over_maxmemory()
call('HSET', lanes, lane, int(serial + 1) .. ' ')
return {'void'}
