-- Which server has which environment.

local Ends = require('channel.ends')
local Jobs = require('run.jobs')
local Members = require('run.members')
local M = ...

-- environment -> "<its server's seat> <tag>", and once that has ended " <when> <how, and traceback>"
M.ROSTER = OBJECT .. 'roster'

function M.is_open(seat) return call('HGET', PREFIX .. 'seat:' .. seat, 'state') == 'open' end

-- The next page of the ids that a server serves, and whether it is the last.
local function next_ids(job)
  local text = call('GETRANGE', job.ids, job.at, job.at + 4 * PAGE - 1)
  local is_last = #text < 4 * PAGE
  text = is_last and text or string.match(text, '^.* ')
  job.at = is_last and 0 or job.at + #text
  local ids = split(text)
  spend(#ids)
  return ids, is_last
end

-- Its ids are kept apart from the job, which is written again after each page.
function M.job_for_server(id, seat)
  local job = {seat = id, entry = id .. ' ' .. seat.tag, at = 0}
  job.ids = Jobs.scratch(job, 'ids ' .. id .. ' ' .. seat.state)
  call('SET', job.ids, seat.ids)
  return job
end

function M.note_departure_step(job)
  local ids, is_last = next_ids(job)
  local entries = {}
  for i, entry in ipairs(in_pieces('HMGET', M.ROSTER, ids)) do
    if entry == job.entry then entries[#entries + 1], entries[#entries + 2] = ids[i], entry .. ' ' .. job.ending end
  end
  in_pieces('HSET', M.ROSTER, entries)
  if is_last then Ends.announce_change() end
  return is_last
end

-- Enters a server in the roster. A new one takes over its ids at once. One that `returns` after it was taken for dead
-- first goes through its ids, and is refused if another server has taken over any of them.
function M.enlist_step(job)
  local ids, is_last = next_ids(job)
  local seen, entries = {}, {}
  for i, entry in ipairs(in_pieces('HMGET', M.ROSTER, ids)) do
    local server = entry and string.match(entry, '^%S+')
    if server and not seen[server] and M.is_open(server) then
      job.is_refused = job.returns
      Members.end_seat(job.returns and job.seat or server, 'displaced', '', now())
      if job.is_refused then return true end
      wake('data')
    end
    seen[server or ''], entries[2 * i - 1], entries[2 * i] = true, ids[i], job.entry
  end
  if job.returns then
    job.returns = not is_last
    return
  end
  in_pieces('HSET', M.ROSTER, entries)
  if is_last then Ends.announce_change() end
  return is_last
end
