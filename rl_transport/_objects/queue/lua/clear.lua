-- Drops every item, lease, reservation and dead letter, and a finish. Groups stay, and ids go on.

local DeadLetters = require('queue.dead_letters')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Leases = require('delivery.leases')
local Pacing = require('queue.pacing')
local Stream = require('queue.stream')
local Suspects = require('queue.suspects')

Leases.clear_all()
call('UNLINK', Stream.STREAM, Stream.MASKS, Stream.DUE, Pacing.RESERVED, DeadLetters.DEAD_LETTERS)
for _, field in ipairs({'version', 'newest', 'used', 'gone_back_to', 'slack'}) do remember(field, nil) end
for _, group in ipairs(Items.groups()) do
  call('UNLINK', Groups.waiting_set(group), Groups.attempts_hash(group))
  Suspects.forget_all(group)
  remember('spent ' .. group, nil)
  remember('waiting ' .. group, 0)
  remember('pulled ' .. group, recall('last'))
end
wake('pace')
return {'ok'}
