-- Reads one page of the values of the metrics in rest(), leaving out the first `skip` values of the first metric.
-- `lists` has the values of each metric that it has reached, and `has_more` is about the last of these.

local Payloads = require('payload.payloads')

local found, bytes = {}, 0
for i, key in ipairs(rest()) do
  local values, offset = {}, i == 1 and args.skip or 0
  found[i] = values
  repeat
    if work_left <= 0 or bytes > Payloads.PAGE_BYTES then return {'ok', found, 1} end
    local page = call('LRANGE', OBJECT .. 'metric:' .. key, offset + #values, offset + #values + 7)
    for _, value in ipairs(page) do values[#values + 1], bytes = value, bytes + #value end
    spend(2)
  until #page < 8
end
return {'ok', found, 0}
