-- The usual acknowledgement: up to a page of consecutive numbers, whose episodes are of the only agent.

local Current = require('episodes.current')
local Freeing = require('episodes.freeing')
local Gate = require('run.gate')
local Index = require('episodes.index')
local Parts = require('episodes.parts')

if not args.first or args.last - args.first >= PAGE
  or (args.round ~= '' and args.round ~= Current.round) then return end
local found = Index.between(args.first, args.last)
local parts = Parts.sole_parts(found)
if not parts then return end
Gate.allow_over_maxmemory()
Freeing.free_between(args.first, args.last, found, parts, args.outcome)
Freeing.wake_waiters()
return 'ok'
