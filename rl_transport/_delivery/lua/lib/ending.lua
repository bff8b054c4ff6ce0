-- An object that has finished takes nothing new, and its readers drain it.

local Launches = require('run.launches')
local M = ...

-- With `opened`, only a finish after that time counts. Format 1 stores no time for some objects, only `finished`.
function M.is_finished(opened)
  local at = state.finished_at or state.finished
  return at ~= nil and tonumber(at) >= (opened or 0)
end

-- Notes who has finished the object or brought it closer to that.
function M.sign(member) remember('finisher', Launches.signature(member)) end

function M.finish(at, member)
  M.sign(member or MEMBER)
  remember('finished_at', at or now())
  note_time()
  wake('data')
  wake('room')
end

function M.reopen()
  for _, field in ipairs({'finished_at', 'finished', 'finisher', 'departed'}) do remember(field, nil) end
end

function M.undo_launch(is_earlier)
  if is_earlier(state.finisher) then M.reopen() end
end
