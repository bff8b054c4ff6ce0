-- The oldest message that is on its way between a pool and its servers, or the one with that serial.

local owners, oldest = call('SMEMBERS', OBJECT .. 'seats'), {}
owners[#owners + 1] = 'pool'
for _, owner in ipairs(owners) do
  for _, message in ipairs(call('LRANGE', mailbox(owner), 0, -1)) do
    local serial, record = string.match(message, '^(%d+) %d+ %S+ %S+ (.*)$')
    if serial == key or (key == '' and (not oldest[1] or serial < oldest[1])) then
      oldest = {serial, {{owner == 'pool' and 'reply' or 'request', record}}}
    end
  end
end
return oldest
