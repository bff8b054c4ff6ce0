-- One page of the ranges of rows that have been freed, from after the row `after` on, each as its first and its last.
-- `group_size` is 0 unless add_groups numbers the rows. Reads only.

local Ranges = require('delivery.ranges')

if state.numbering ~= 'indexed' then return {'ok', 0, {}} end
return {'ok', limit('group_size'),
  call('ZRANGEBYSCORE', Ranges.FREED, '(' .. args.after, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE)}
