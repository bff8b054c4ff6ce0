-- Drops every episode, request, claim and finish. The numbers below `at` count as freed.

count('dropped_discarded', counter('items'))
count('items', -counter('items'))
count('bytes', -counter('bytes'))
free_all()
call('UNLINK', INDEX, FREED, CURSORS, NAMED, WANTED, AWAITED, FAILURES, BLOCKED, AGENTS)
for _, worker in ipairs(call('SMEMBERS', WORKERS)) do
  call('UNLINK', stream(worker), unfinished(worker))
  for field, seat in pairs(hash(worker_key(worker))) do
    if string.match(field, '^seat ') and seat_field(seat, 'state') == 'open' then
      call('SADD', AGENTS, string.sub(field, 6))
    end
  end
end
if at > 0 then mark_freed(0, at - 1) end
call('HDEL', STATE, 'finished_at', 'short')
call('HINCRBY', STATE, 'round', 1)
settle_needed()
announce()
wake('numbering')
wake('data')
return {'ok'}
