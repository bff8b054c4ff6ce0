-- Tells a writer whether the caller could open its GPU memory. Without `known`, only drops the
-- question. A repeat gives the same answer.

local writer, gpu = string.match(question, '^(%x+) (.*)$')
call('HDEL', PREFIX .. 'member:' .. ME .. ':questions', question)
if known == 1 and is_alive(writer) then
  local key = PREFIX .. 'member:' .. writer .. ':answers'
  call('HSET', key, gpu .. ' ' .. ME, refusal)
  call('SPUBLISH', key, '')
end
return {'ok'}
