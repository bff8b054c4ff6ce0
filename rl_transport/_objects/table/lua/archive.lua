-- Frees the entries of the archive's log before the number `written`, and lists the next, which begin at `first`. The
-- log has `stored` entries, and `is_over` says that no more will come.
-- The `action` "begin" makes the caller the table's archive, of `stage`. With "leave", nothing more is logged.
-- "displaced" means that another archive has begun since, and "other_stage" that the table is archived at another.

local Archiving = require('table.archiving')
local Ending = require('delivery.ending')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Rows = require('table.rows')
local Supply = require('table.supply')
local Teams = require('delivery.teams')
local Waiters = require('delivery.waiters')

local stage = args.stage
if args.action == 'begin' then
  if not Marks.has_group(stage) then return {'no_stage'} end
  if state.archived and state.archived ~= stage then return {'other_stage', state.archived} end
  remember('archived', stage)
  remember('archivist', args.token)
elseif state.archivist ~= args.token then
  return {'displaced'}
elseif args.action == 'leave' then
  remember('archived', nil)
end
Rows.stages() -- this has the cells saved when the script ends
Archiving.free_until(args.written)
Waiters.note_change()

local function is_over()
  local left = Rows.rows_in(stage, Rows.UNREADY) + Rows.rows_in(stage, Rows.WAITING) + Rows.rows_in(stage, Rows.LEASED)
  if not Ending.is_finished() or left > Supply.remainder_of(stage) or Supply.may_get_rows_back(stage) then
    return false
  end
  for _, team in ipairs(call('EXISTS', Marks.MARKS) == 1 and call('SMEMBERS', OBJECT .. 'named_teams') or {}) do
    if Teams.group_of(team) == stage and call('EXISTS', Leases.uncommitted(team)) == 1 then return false end
  end
  return true
end

return {'ok', int(recall('archive_from')), call('LLEN', Archiving.LOG), is_over() and 1 or 0, limit('group_size'),
  Archiving.first_entries(PAGE / 2, args.most_bytes)}
