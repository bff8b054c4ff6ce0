-- Reads one page of a long sample, with each item as key:probability:uses. It is empty if the read has ended.

local Items = require('replay.items')

local listed = call('HGET', Items.DRAWN, Items.page_name(ME .. ' ' .. args.read, args.page)) or ''
return {'ok', listed, Items.sampled_records(' ' .. listed)}
