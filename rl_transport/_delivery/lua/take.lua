-- Leases between `least` and `most` items of a group to the caller, or as many to each rank of its
-- team, whose places come in replicas of `copies`. With `give_up`, a step that would wait times out.
-- The reply has five words, then take_details:
-- ok <lease, or -> <whether it only borrows from that lease> <size of the largest share> <left>
-- | finished <items left over> | workers_failed | full | timeout | waiting | again | displaced
-- | regrouped | rank_closed or rank_failed <place> | a status of the object's own

local team, refused
if ticket ~= '' then
  team, refused = enter_team(ticket)
  if not team then return {refused, 0, 0, 0, 0} end
end
local ranks = team and team.size / copies or 1

local function lease_out(shares)
  local holders, widest, leases = {}, 0, {}
  for rank, share in ipairs(shares) do
    widest = math.max(widest, #share)
    local lender = #share > 0 and rank or 1 -- an empty share is filled from the first
    holders[lender] = holders[lender] or {}
    for place = (rank - 1) * copies, rank * copies - 1 do
      table.insert(holders[lender], team and team.name .. '/' .. place or ME)
    end
  end
  for rank, share in ipairs(shares) do
    leases[rank] = #share > 0 and grant(group, team, holders[rank], share) or '-'
  end
  return 'ok ' .. widest .. ' ' .. table.concat(leases, ' ')
end

local function outcome()
  local complete = state.finished and not stock.coming(group)
  local closing = complete or failures_since(opened, stock.suppliers and stock.suppliers(group))
  local wish = {most = most, least = least, ranks = ranks, closing = closing}
  local shares, status = stock.choose(group, wish)
  if shares then return lease_out(shares) end
  if status then return status end
  -- What others hold may yet come back. Two readers that both hold some must not wait for each other.
  if closing and (team or recall('leased ' .. group) == 0 or call('EXISTS', holds(ME)) == 1) then
    return (complete and 'finished ' or 'workers_failed ') .. stock.ready(group)
  end
  if least == 0 then return 'ok 0' .. string.rep(' -', ranks) end
  local need, ready = least * ranks, stock.ready(group)
  if not closing and ready < need and (need > math.min(limit(stock.item_limit) or need, limit('max_waiting') or need)
    or (state.pressure and ready == counter('items'))) then return 'full' end
  if give_up == 1 then return 'timeout' end
  need = wish.fewest or need
  call('HSET', WAKE_AT, group, math.min(need, tonumber(call('HGET', WAKE_AT, group) or need)))
  note_wait('items ' .. int(need) .. ' ' .. group)
  return 'waiting'
end

local decision = team and decision_of(team)
if not decision then
  decision = team and absence(team) or outcome()
  if team and decision ~= 'waiting' and decision ~= 'again' then decide(team, decision) end
end
local words = split(decision)
if words[1] ~= 'ok' then return {words[1], words[2] or 0, 0, 0, 0} end
local own = words[3 + (team and math.floor(team.place / copies) or 0)]
return {'ok', own == '-' and words[3] or own, own == '-' and 1 or 0, words[2], stock.ready(group)}
