-- Asks readers to open one of the caller's allocations on a GPU, and lists their answers so far:
-- none, '' for success, or the cause of the failure. A repeat asks those who are silent again.
-- ok <for each reader: its answer>

local answers = {}
for i, reader in ipairs(rest()) do
  answers[i] = call('HGET', PREFIX .. 'member:' .. ME .. ':answers', gpu .. ' ' .. reader)
  local key = PREFIX .. 'member:' .. reader
  if not is_alive(reader) then
    answers[i] = ''
  elseif not answers[i] and call('HSET', key .. ':questions', ME .. ' ' .. gpu, file) == 1 then
    call('HINCRBY', RUN, 'news', 1)
    call('SPUBLISH', key, '')
  end
end
return {'ok', answers}
