-- Hands out row numbers that nobody has had before. "mixed" means that add_groups numbers this table's rows.

local Ending = require('delivery.ending')
local Writers = require('delivery.writers')

if state.numbering == 'indexed' then return {'mixed'} end
if Ending.is_finished() then return {'finished'} end
local first = recall('next')
remember('next', first + args.amount)
remember('numbering', 'allocated')
Writers.note_writer()
return {'ok', int(first)}
