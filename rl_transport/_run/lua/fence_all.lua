-- The first step of deleting a run: nobody can write to it afterwards. Each call fences one page of the members.

local Gate = require('run.gate')
local Presence = require('run.presence')

Gate.allow_over_maxmemory()
local members = call('ZPOPMIN', Presence.ALIVE, PAGE)
for i = 1, #members, 2 do
  call('UNLINK', PREFIX .. 'member:' .. members[i] .. ':seats', PREFIX .. 'member:' .. members[i] .. ':lanes')
end
call('DEL', RUN)
return {#members == 2 * PAGE and 'more' or 'ok'}
