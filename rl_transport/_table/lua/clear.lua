-- Drops every row, lease and metric, and a finish. Every row number handed out so far is spent.

clear_all()
loaded, changed, tallied, queued = {}, {}, {}, {}
local size = limit('group_size')
remember('next', math.ceil(recall('next') / size) * size)
remember('has_rows', nil)
if recall('next') > 0 then mark_freed(0, recall('next') - 1) end
for _, stage in ipairs(stock.groups()) do
  call('UNLINK', waiting_rows(stage), whole_groups(stage))
  for _, status in ipairs({'u', WAITING, LEASED}) do remember(status .. ' ' .. stage, nil) end
end
for _, key in ipairs(call('HKEYS', OBJECT .. 'metrics')) do call('UNLINK', OBJECT .. 'metric:' .. key) end
call('UNLINK', ROWS, RECORDS, SOURCES, OBJECT .. 'metrics')
wake('cells')
return {'ok'}
