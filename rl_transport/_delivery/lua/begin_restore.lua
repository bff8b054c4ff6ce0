-- Makes the caller the one that loads into a buffer, unless another living member is "busy" with that. The rest of the
-- arguments are the fingerprints of its snapshots, and `name` stands for all of them. It returns those that the buffer
-- holds already. If an earlier load of the same was cut off, `leftover` says whether its part is all that the buffer
-- has ("alone") or not ("mixed").

local Presence = require('run.presence')
local Snapshots = require('delivery.snapshots')

if state.restorer and state.restorer ~= MEMBER and Presence.is_alive(state.restorer) then return {'busy'} end
local is_empty, others = counter('items') == 0, counter('produced') - recall('restored')
if is_empty then Snapshots.forget_contents() end
local held, leftover = {}, ''
for i = REST, #ARGV do
  if call('ZSCORE', Snapshots.HELD, ARGV[i]) then held[#held + 1] = ARGV[i] end
end
if state.restoring == args.name and recall('restored') > recall('restored_before') then
  leftover = tonumber(state.others_before or -1) == others and 'alone' or 'mixed'
else
  remember('restoring', args.name)
  remember('restored_before', recall('restored'))
  remember('others_before', is_empty and others or nil)
end
remember('restorer', MEMBER)
return {'ok', held, leftover}
