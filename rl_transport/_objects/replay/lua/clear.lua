-- Drops every item and a finish, and resets the limiter. The keys of new items go on counting from the last.

local Buckets = require('replay.buckets')
local Items = require('replay.items')
local Ledger = require('payload.ledger')
local Pins = require('delivery.pins')
local Snapshots = require('delivery.snapshots')
local Writers = require('delivery.writers')

count('dropped_discarded', counter('items'))
count('items', -counter('items'))
count('bytes', -counter('bytes'))
Items.save_items()
call('UNLINK', Items.RECORDS, Items.FACTS, Items.AGES, Items.LOWEST, Items.RANKING, Items.VERSIONS, Items.COOLING,
  Pins.READS, Items.DRAWN, Pins.PINS, Items.REMOVED, Items.SPENT, Buckets.BUCKETS, Buckets.ADDRESSES)
Ledger.free_all()
Writers.start_over()
Snapshots.forget_contents()
for _, field in ipairs({'inserts', 'samples', 'top', 'is_full'}) do remember(field, nil) end
wake('room')
return {'ok'}
