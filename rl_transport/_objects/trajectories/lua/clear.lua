-- Drops every step and a finish, and resets the limiter. The keys of new steps go on counting from the last. Updates of
-- priorities stay until their page is evicted, since the page may get new steps.

local Ledger = require('payload.ledger')
local Log = require('trajectories.log')
local Snapshots = require('delivery.snapshots')
local Writers = require('delivery.writers')

count('dropped_discarded', counter('items'))
count('items', -counter('items'))
count('bytes', -counter('bytes'))
remember('floor', recall('end'))
call('UNLINK', Log.LOG, Log.HOLES)
Ledger.free_all()
Writers.start_over()
Snapshots.forget_contents()
for _, field in ipairs({'inserts', 'samples', 'top', 'is_full', 'wanted', 'reserve'}) do remember(field, nil) end
Log.evict()
wake('room')
return {'ok'}
