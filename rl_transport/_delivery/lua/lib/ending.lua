-- An object that has finished takes nothing new, and its readers drain it.

local M = ...

-- With `opened`, only a finish after that time counts. Format 1 stores no time for some objects, only `finished`.
function M.is_finished(opened)
  local at = state.finished_at or state.finished
  return at ~= nil and tonumber(at) >= (opened or 0)
end

function M.finish(at)
  remember('finished_at', at or now())
  note_time()
  wake('data')
  wake('room')
end

function M.reopen()
  remember('finished_at', nil)
  remember('finished', nil)
end
