-- Ends the caller's meeting with the outcome `failure`, unless it is over. A caller that has not arrived yet does so
-- first, so that the ranks that wait for it hear of its failure. A repeat changes nothing.

local Ranks = require('weights.ranks')

local outcome = Ranks.attend(args)
if outcome then return {'over', outcome} end
-- Ranks that come later are told of an error too. After a timeout they wait, since the same call may be tried again.
if string.find(args.failure, '^error') then
  remember('failed_call', args.call)
  remember('failure', args.failure)
end
Ranks.end_meeting(function(_, number) return number <= args.call and args.failure or 'again 0' end)
return {'over', args.failure}
