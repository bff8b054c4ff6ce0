-- Takes the rows after REST out of a stage's leases, whoever holds them. The stage is then `done`
-- with them, or else has never had them.
-- ok | no_stage

stock.groups()
if not declared[stage] then return {'no_stage'} end
local named = {}
for _, id in ipairs(rest()) do named[id] = true end
for _, number in ipairs(call('HKEYS', LEASES)) do
  local lease, left = lease_of(number), {}
  if lease.group == stage then
    for _, id in ipairs(lease.ids) do
      if not named[id] then left[#left + 1] = id end
    end
    if #left == 0 then
      end_lease(lease)
    elseif #left < #lease.ids then
      count_leased(stage, lease.team, #left - #lease.ids)
      call('HSET', LEASES, number, table.concat(
        {stage, lease.team, table.concat(lease.holders, ','), table.concat(left, ' ')}, ' '))
    end
  end
end
local ids = stock.present(rest())
for _, team in ipairs(call('SMEMBERS', OBJECT .. 'named_teams')) do
  if string.match(team, ':(.*)$') == stage then in_pieces('ZREM', uncommitted(team), ids) end
end
if done == 1 then
  stock.close(stage, ids)
  mark(stage, unsettled(stage, ids), 'consumed')
else
  mark(stage, ids, nil)
  for _, id in ipairs(ids) do
    entry(id).tries[stage], changed[id] = nil, true
    set_status(id, stage, UNREADY)
    reconsider(id, stage)
  end
end
return {'ok'}
