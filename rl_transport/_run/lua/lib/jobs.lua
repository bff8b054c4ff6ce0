-- Jobs: work that may be too long for one script, since Redis serves nobody else while one runs.
--
-- A job is a table of plain data and a function, NAME_step, that does one page of the work. The
-- function returns nothing while there is more to do, and else its result. Most jobs end in the
-- script that starts them. One that does not is stored, and review.lua goes on with it. Until it has
-- ended, every other call on the object is refused as "behind", and its caller runs review.lua too.
-- So nobody sees half of a job, and it is completed even if its own caller dies.
--
-- A job is stored as JSON, which keeps 14 digits. Times and versions must therefore be text.

local M = ...

M.JOBS = OBJECT .. 'jobs'
M.WORKING = PREFIX .. 'working' -- the objects that have stored jobs

-- A key for data that is too large for the job itself. It is deleted when the job ends.
function M.scratch(job, name)
  job.scratch = job.scratch or {}
  job.scratch[name] = OBJECT .. 'scratch:' .. name
  return job.scratch[name]
end

local function clean_up(job)
  for _, key in pairs(job.scratch or {}) do call('UNLINK', key) end
  if job.input then call('UNLINK', job.input) end
end

function M.work_on(job, step)
  while work_left > 0 do
    spend(1)
    local result = step(job)
    if result then
      if job.scratch or job.input then clean_up(job) end
      return result
    end
  end
end

local function store_job(name, job)
  job.name, job.caller, at_end.has_jobs = name, ME, true
  call('RPUSH', M.JOBS, cjson.encode(job))
  call('SADD', M.WORKING, SCOPE)
end

-- Leaves a job to another object than the caller's. Whoever calls on that next will do it.
function M.leave_job(scope, job)
  spend(2)
  if call('EXISTS', PREFIX .. scope .. 'settings') == 0 then return end
  job.caller = MEMBER
  call('RPUSH', PREFIX .. scope .. 'jobs', cjson.encode(job))
  call('SADD', M.WORKING, scope)
  call('SPUBLISH', PREFIX .. scope .. 'data', '')
end

-- Does a job now or later, after any that were started before it.
function M.start_job(name, step, job)
  if at_end.has_jobs or not M.work_on(job, step) then store_job(name, job) end
end

-- Where a lane's call keeps arguments that were too many to send with it.
function M.input_key(lane, serial) return PREFIX .. 'member:' .. MEMBER .. ':input:' .. lane .. ':' .. serial end
M.INPUTS = PREFIX .. 'member:' .. MEMBER .. ':inputs' -- those keys, until a job takes them over

-- Does the job that is the point of a `once` script, and whose result is its reply. The arguments
-- in rest() are the job's input.
function M.reply_with_job(name, step, job)
  local lane, serial, ahead = string.match(ARGV[3], '^(%d+) (%d+) %d+ (%d+)$')
  job.at, job.size = 0, #ARGV - REST + 1
  if ahead ~= '0' then
    job.input, job.size = M.input_key(lane, serial), tonumber(ahead)
    call('SREM', M.INPUTS, job.input)
  end
  local reply = not at_end.has_jobs and M.work_on(job, step)
  if reply then return reply end
  if not job.input and job.size > 0 then
    job.input = M.input_key(lane, serial)
    in_pieces('RPUSH', job.input, rest())
  end
  job.lane, job.serial = lane, serial
  store_job(name, job)
  return {'pending'}
end

-- Up to `most` words of a job's input, after the first `offset`.
function M.input_at(job, offset, most)
  local last, words = math.min(offset + most, job.size), {}
  if job.input and last > offset then return call('LRANGE', job.input, offset, last - 1) end
  for i = offset + 1, last do words[i - offset] = ARGV[REST + i - 1] end
  return words
end

-- The next words of a job's input, and whether they are the last.
function M.next_input(job, most)
  local words = M.input_at(job, job.at, most)
  job.at = job.at + #words
  return words, job.at == job.size
end

-- The next page of a scan, and whether it is the last. After that, the next scan starts afresh.
function M.next_of_scan(job, command, key, most)
  local page = call(command, key, job.cursor or '0', 'COUNT', most)
  job.cursor = page[1] ~= '0' and page[1] or nil
  return page[2], not job.cursor
end

-- The rank at which to continue reading a sorted set, given the last member read and its score. If that member has been
-- removed since, reading restarts at the first member with that score, so it may repeat members but skips none.
function M.rank_after(key, score, member)
  if member == '' then return 0 end
  if tonumber(call('ZSCORE', key, member) or '') == tonumber(score) then return call('ZRANK', key, member) + 1 end
  return call('ZCOUNT', key, '-inf', '(' .. score)
end
