-- Messages between one pool and the servers of its environments. A server's mailbox is named after
-- its seat; the pool's is called "pool".

local Jobs = require('run.jobs')
local Members = require('run.members')
local Payloads = require('payload.payloads')
local M = ...

-- environment -> "<its server's seat> <tag>", and once that has ended " <when> <how, and traceback>"
M.ROSTER = OBJECT .. 'roster'
M.SILENT = OBJECT .. 'silent' -- the seats of servers that run but send no heartbeats
-- A list of "serial size payload ticket record".
function M.mailbox(owner) return OBJECT .. 'mail:' .. owner end

-- The last of its results is the position at which the record starts.
function M.parse_message(message) return string.match(message, '^(%d+) (%d+) (%S+) (%S+) ()') end

-- Goes through the first page of a mailbox, and frees the messages up to a serial. Returns the later
-- ones, and whether there may be more.
function M.free_and_read(owner, serial, outcome)
  local later, most = {}, Payloads.records_in_a_page()
  local messages = call('LRANGE', M.mailbox(owner), 0, most - 1)
  for _, message in ipairs(messages) do
    local number, size, payload = M.parse_message(message)
    if tonumber(number) > serial then
      later[#later + 1] = message
    else
      Payloads.free(payload)
      count('items', -1)
      count('bytes', -tonumber(size))
      count(outcome, 1)
    end
  end
  if #later < #messages then call('LTRIM', M.mailbox(owner), #messages - #later, -1) end
  spend(#messages * PAGE / most)
  return later, #messages == most
end

function M.discard_mail_step(job) return not select(2, M.free_and_read(job.owner, math.huge, 'dropped_discarded')) end

function M.discard_mail(owner) Jobs.start_job('discard_mail', M.discard_mail_step, {owner = owner}) end

local function roster_changed()
  remember('roster', recall('roster') + 1)
  wake('mail:pool')
end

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
  if is_last then roster_changed() end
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
    end
    seen[server or ''], entries[2 * i - 1], entries[2 * i] = true, ids[i], job.entry
  end
  if job.returns then
    job.returns = not is_last
    return
  end
  in_pieces('HSET', M.ROSTER, entries)
  if is_last then roster_changed() end
  return is_last
end
