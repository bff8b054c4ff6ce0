-- The first step of deleting a run: nobody can write to it afterwards. A repeat finds nothing.

for _, member in ipairs(call('ZRANGE', ALIVE, 0, -1)) do
  call('DEL', PREFIX .. 'member:' .. member .. ':seats', PREFIX .. 'member:' .. member .. ':lanes')
end
call('DEL', RUN, ALIVE)
return {'ok'}
