-- What a buffer knows of its snapshots. Each is known by a fingerprint, which the archive code makes.
--
-- `state.restorer` is the member that is loading. `state.restoring` names what it loads, and stays if that load is cut
-- off. `restored_before` and `others_before` are what had been restored, and what others had written, when it began.

local M = ...

M.HELD = OBJECT .. 'snapshots' -- those that were saved from it or loaded into it since it was cleared, by time
M.SOURCES = OBJECT .. 'loaded_from' -- the run and name of a saved buffer -> the snapshot of it that was loaded last
local KEPT = 1000

function M.note_held(fingerprint)
  call('ZADD', M.HELD, int(now()), fingerprint)
  call('ZREMRANGEBYRANK', M.HELD, 0, -KEPT - 1)
end

function M.forget_contents()
  call('UNLINK', M.HELD)
  remember('restoring', nil)
end
