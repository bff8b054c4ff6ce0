-- Drops every item, lease, reservation and dead letter, and a finish. Groups stay, and ids go on.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Leases = require('delivery.leases')
local Pacing = require('delivery.pacing')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')

Leases.clear_all()
call('UNLINK', Stream.STREAM, Stream.MASKS, DeadLetters.DEAD_LETTERS)
remember('slack', nil)
for _, group in ipairs(Items.groups()) do
  call('UNLINK', Groups.waiting_set(group), Groups.attempts_hash(group))
  Suspects.forget_all(group)
  remember('spent ' .. group, nil)
  remember('waiting ' .. group, 0)
  remember('pulled ' .. group, recall('last'))
end
Pacing.clear()
return {'ok'}
