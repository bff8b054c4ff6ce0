-- Drops every item, lease, reservation and dead letter, and a finish. Groups stay, and ids go on.

clear_all()
call('UNLINK', STREAM, FACTS, DUE, RESERVED, DEAD_LETTERS)
for _, field in ipairs({'version', 'newest', 'used'}) do remember(field, nil) end
for _, group in ipairs(stock.groups()) do
  call('XGROUP', 'CREATE', STREAM, group, '0', 'MKSTREAM')
  remember('waiting ' .. group, 0)
  remember('pulled ' .. group, recall('last'))
end
wake('pace')
return {'ok'}
