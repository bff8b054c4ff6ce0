-- Frees the reader's messages up to `serial`, and reads one page of the later ones. A repeat reads the same.
-- `finished_at` is when a pool last closed, and `silent` has some of the servers that send no heartbeats.

local Mail = require('envs.mail')

local messages, has_more = Mail.free_and_read(args.reader, args.serial, 'consumed')
return {'ok', messages, has_more and 1 or 0, state.finished_at or '0', state.roster or '0',
  call('SRANDMEMBER', Mail.SILENT, PAGE)}
