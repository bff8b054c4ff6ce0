-- How the ends of a channel find each other, and hear of each other's end. They do all else without scripts.

local M = ...

M.SERVERS = OBJECT .. 'servers' -- a responder's seat -> the file of its socket, or "-"
M.SILENT = OBJECT .. 'silent' -- those that run but send no heartbeats

local FORMER, MOST_FORMER = OBJECT .. 'former_ends', 32 -- the seats that have left last
local GONE = '\5' -- the kind of packet, as in packets.py

function M.announce_change()
  remember('roster', recall('roster') + 1)
  wake('servers')
end

-- Returns whether the calling responder is new.
function M.enlist(file)
  local before = call('HGET', M.SERVERS, ME)
  if before == file then return false end
  call('HSET', M.SERVERS, ME, file)
  M.announce_change()
  return not before
end

-- The seat may have pushed to the list of one that left shortly before it, and not have lived to hear of that.
local function remove_lists(id)
  call('LPUSH', FORMER, id)
  call('LTRIM', FORMER, 0, MOST_FORMER - 1)
  local lists = {}
  for i, seat in ipairs(call('LRANGE', FORMER, 0, -1)) do
    lists[2 * i - 1], lists[2 * i] = OBJECT .. 'requests:' .. seat, OBJECT .. 'replies:' .. seat
  end
  call('UNLINK', unpack(lists))
  spend(4)
end

function M.unlist(id)
  remove_lists(id)
  call('SREM', M.SILENT, id)
  if call('HDEL', M.SERVERS, id) == 1 then M.announce_change() end
end

-- Any seat may have been a caller, so responders are told to forget its requests. The notice follows those in their
-- lists. In an object with more responders than one script can tell, the others may still answer them.
function M.end_left(id)
  M.unlist(id)
  for _, server in ipairs(call('HRANDFIELD', M.SERVERS, PAGE / 2)) do
    call('RPUSH', OBJECT .. 'requests:' .. server, id .. ' ' .. GONE)
    call('EXPIRE', OBJECT .. 'requests:' .. server, 600) -- as in inbox.py
    spend(1)
  end
end

-- rest() has the name and the total of each of the calling end's counters, so a repeat adds nothing. `on_more` gets
-- those that have grown, and by how much.
function M.count_totals(on_more)
  local seat = PREFIX .. 'seat:' .. ME
  for i = REST, #ARGV, 2 do
    local name, more = ARGV[i], ARGV[i + 1] - (call('HGET', seat, '#' .. ARGV[i]) or 0)
    if more > 0 then
      call('HSET', seat, '#' .. name, ARGV[i + 1])
      count(name, more)
      on_more(name, more)
    end
  end
end

function M.note_silence(id, is_silent_now)
  if call('HEXISTS', M.SERVERS, id) == 1 and call(is_silent_now and 'SADD' or 'SREM', M.SILENT, id) == 1 then
    M.announce_change()
  end
end
