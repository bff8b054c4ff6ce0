-- Lists the numbers that a worker could play, those it has claimed included.
-- ok <its own> <anyone's> <claimed by it>

call('SADD', HELPERS, worker .. ' ' .. agent)
return {'ok', wanted_with(worker), wanted_with(ANYONE), wanted_with(claimed_by(worker))}
