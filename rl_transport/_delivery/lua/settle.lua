-- Ends a lease as `action` says: ack, release, undo (a release that is no attempt), or keep, which
-- does not end it. First rejects the items that follow REST, each with its outcome.
-- ok | lost

local lease = call('SISMEMBER', holds(holder), number) == 1 and lease_of(number)
if not lease then
  call('SREM', holds(holder), number)
  return {'lost'}
end
for i = REST, #ARGV, 2 do
  if #unsettled(lease.group, {ARGV[i]}) == 1 then stock.reject(lease.group, ARGV[i], ARGV[i + 1]) end
end
if action == 'ack' then
  acknowledge(lease, holder)
elseif action ~= 'keep' then
  give_back(lease, action == 'release')
end
return {'ok'}
