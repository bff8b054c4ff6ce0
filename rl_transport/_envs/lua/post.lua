-- Puts messages into mailboxes; an entry's extras are the owner and the ticket. One for an owner
-- that has left is dropped. An environment has one step under way at most, so none has to wait.
-- <ok | room | audience> <taken>

if audience_changed(audience) then return {'audience', 0} end
if ARGV[REST + 1] == ASKING then return {'room', 0} end
for i = REST, #ARGV, 5 do
  local payload, owner = adopt(ARGV[i + 1]), ARGV[i + 3]
  count('produced', 1)
  if owner == 'pool' and (call('HGET', STATE, 'pool') or '') ~= '' or is_open(owner) then
    local serial = int(math.max(now(), tonumber(call('HGET', STATE, 'serial') or 0) + 1))
    call('HSET', STATE, 'serial', serial)
    local head = serial .. ' ' .. ARGV[i] .. ' ' .. payload .. ' ' .. ARGV[i + 4] .. ' '
    call('RPUSH', mailbox(owner), head .. ARGV[i + 2])
    count('items', 1)
    count('bytes', tonumber(ARGV[i]))
    wake('mail:' .. (owner == 'pool' and owner or member_of(owner)))
  else
    free(payload)
    count('dropped_discarded', 1)
  end
end
return {'ok', (#ARGV - REST + 1) / 5}
