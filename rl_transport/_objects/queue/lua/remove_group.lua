-- Removes a group, and frees what waited for it alone.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')

if state['waiting ' .. args.group] then
  Leases.forget_leases(args.group)
  Jobs.start_job('remove_group', Groups.remove_group_step, {group = args.group})
  Jobs.start_job('move_letters', DeadLetters.move_letters_step,
    {group = args.group, action = 'forget', all = true, moved = 0})
end
return Jobs.reply_with_job('reclassify_all', Groups.reclassify_all_step, {})
