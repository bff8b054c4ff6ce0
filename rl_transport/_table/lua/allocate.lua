-- Hands out row numbers that nobody has had before.
-- ok <the first> | finished

if state.finished then return {'finished'} end
local first = recall('next')
remember('next', first + amount)
note_writer()
return {'ok', int(first)}
