-- Ends each lease that holds one of the rows after REST, so that its stage gets them again.
-- <how many rows that gave back>

local wanted, total = {}, 0
for _, id in ipairs(rest()) do wanted[id] = true end
for _, number in ipairs(call('HKEYS', LEASES)) do
  local lease = lease_of(number)
  for _, id in ipairs((stage == '' or lease.group == stage) and lease.ids or {}) do
    if wanted[id] then
      total = total + #lease.ids
      give_back(lease, true)
      break
    end
  end
end
return {total}
