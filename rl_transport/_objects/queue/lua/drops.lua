-- Lists the latest drops, newest first. Reads only.

local DeadLetters = require('queue.dead_letters')

return {'ok', call('LRANGE', DeadLetters.DROPS, 0, -1)}
