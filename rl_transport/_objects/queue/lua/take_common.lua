-- The usual take: a lone reader gets the next items of a queue without pacing, none of which has been delivered before.

local Groups = require('queue.groups')
local Leases = require('delivery.leases')
local Payloads = require('payload.payloads')
local Stream = require('queue.stream')
local Gate = require('run.gate')

local group, waiting = args.group, recall('waiting ' .. args.group)
local items = math.min(args.most, waiting)
if args.ticket ~= '' or ARGV[REST + 1] ~= '' or state['=max_lag'] or state['spent ' .. group]
  or (state.has_blocked and state['=max_waiting']) or items < math.max(1, args.least)
  or items > Payloads.records_in_a_page() then return end
local range = Groups.next_range(group, items)
if not range then return end
Gate.allow_over_maxmemory()
Groups.pull_range(group, range)
local number = Leases.add_page(nil, group, Leases.NO_TEAM, {ME}, range)
return string.format('ok %s 0 %d %d - - 1', number, items, waiting - items), {Stream.picks_in(range), ''}
