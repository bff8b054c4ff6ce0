-- Returns the team's decision for a step. If there is none yet, `proposal` becomes it. A repeat
-- returns the same. Without a proposal: waiting | displaced | regrouped | <the decision>

local team, refused = enter_team(ticket)
if not team then return {refused} end
local decision = decision_of(team)
if not decision then
  decision = absence(team) or proposal
  if decision ~= '' then decide(team, decision) end
end
return {decision ~= '' and decision or 'waiting'}
