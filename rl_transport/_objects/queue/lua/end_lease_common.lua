-- The usual end of a lease: a lone reader acknowledges a range of items that nobody else needs.

local Budget = require('delivery.budget')
local Gate = require('run.gate')
local Items = require('queue.items')
local Leases = require('delivery.leases')

if args.action ~= 'ack' or ARGV[REST] then return end
local page = Leases.brief_page_of(args.number)
if not (page and page.range and page.holders[1] == args.holder) or Leases.page_names(args.number)[2]
  or not Items.is_done_with(page.group, page.range) then return end
Gate.allow_over_maxmemory()
Items.consume(page.range)
Leases.delete_page(page)
if state.is_full or state.has_blocked then Budget.make_room() end
return 'ok'
