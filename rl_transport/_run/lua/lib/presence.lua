-- Whether a member is still there.

local M = ...

M.ALIVE = PREFIX .. 'alive' -- member -> when its next heartbeat is due, on the run's clock

-- A member's id starts with a tag of its host.
function M.host_of(member) return string.sub(member, 1, 8) end

-- The set of the living members on the same host as `member`.
function M.host_key(member) return PREFIX .. 'host:' .. M.host_of(member) end

function M.is_alive(member) return call('ZSCORE', M.ALIVE, member) ~= false end

-- A silent member has missed its heartbeat, but its process is known to be running.
function M.is_silent(member) return call('HEXISTS', PREFIX .. 'member:' .. member, 'silent') == 1 end

-- Each member listens on a channel of its own, and its host closes that connection when the process
-- ends. Publishing counts the listeners, and unlike PUBSUB SHARDNUMSUB it needs no permission of its
-- own. The message only wakes the member. Returns nil for a member that is not known to listen.
function M.is_connected(member)
  local key = PREFIX .. 'member:' .. member
  if call('HEXISTS', key, 'listens') == 0 then return nil end
  return call('SPUBLISH', key, '') > 0
end

-- The microseconds for which the caller waits for a new writer once all have failed.
function M.replacement_timeout()
  return tonumber(call('HGET', PREFIX .. 'member:' .. MEMBER, 'replacement_timeout') or 0) or 0
end
