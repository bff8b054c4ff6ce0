-- Asks the readers in rest() to open one of the caller's allocations on a GPU. Each answer is nil if it has yet to
-- come, '' for success, or the cause of the failure. A repeat asks those who have not answered again. With an empty
-- `gpu` and `file`, it asks whether they have started CUDA.

local Presence = require('run.presence')

local answers = {}
for i, reader in ipairs(rest()) do
  answers[i] = call('HGET', PREFIX .. 'member:' .. ME .. ':answers', args.gpu .. ' ' .. reader)
  local key = PREFIX .. 'member:' .. reader
  if not Presence.is_alive(reader) then
    answers[i] = ''
  elseif not answers[i] and call('HSET', key .. ':questions', ME .. ' ' .. args.gpu, args.file) == 1 then
    call('HINCRBY', RUN, 'news', 1)
    call('SPUBLISH', key, '')
  end
end
return {'ok', answers}
