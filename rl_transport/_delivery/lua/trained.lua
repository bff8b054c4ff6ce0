-- Lists what a named team was given before `step`, except in the steps after REST. Reads only.
-- ok <items that it has committed so far> <ids> | displaced (another has the place of `token`)

if token ~= '' and call('HGET', team_key(team), 'holder ' .. place) ~= token then return {'displaced'} end
local skipped, ids = {}, {}
for _, each in ipairs(rest()) do skipped[tonumber(each)] = true end
local scored = call('ZRANGEBYSCORE', uncommitted(team), '-inf', '(' .. step, 'WITHSCORES')
for i = 1, #scored, 2 do
  if not skipped[tonumber(scored[i + 1])] then ids[#ids + 1] = scored[i] end
end
return {'ok', recall('committed ' .. team), table.concat(ids, ' ')}
