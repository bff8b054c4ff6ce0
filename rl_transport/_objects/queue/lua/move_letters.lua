-- Requeues or discards, as `action` says, a group's dead letters in rest(), or `all` of them.

local DeadLetters = require('queue.dead_letters')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('move_letters', DeadLetters.move_letters_step,
  {group = args.group, action = args.action, all = args.all == 1, moved = 0})
