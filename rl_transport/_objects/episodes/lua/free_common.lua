-- The usual acknowledgement: up to a page of consecutive numbers, whose episodes are of the only agent.

local Current = require('episodes.current')
local Freeing = require('episodes.freeing')
local Gate = require('run.gate')

if not args.first or args.last - args.first >= PAGE or args.round ~= Current.round then return end
Gate.allow_over_maxmemory()
if not Freeing.free_between(args.first, args.last, args.outcome) then return end
Freeing.wake_waiters()
return 'ok'
