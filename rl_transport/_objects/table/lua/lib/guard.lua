-- Keeps a reader from changing rows that it has lost. Every job that changes rows by number begins here.
--
-- `job.guard` lists the leases that the call is made under, as "kind number holder stage first last;" for each range of
-- rows. The kind is one of:
--   batch, claim   from `take` or `claim`. The caller must still hold the lease, and the row must still be in it.
--   released       the caller has given the row back, and may change it only until the stage takes it again.
-- Each job has its own answer for a group that has been freed. A freed row of a stored group is still checked, since a
-- drop or a shared cell would reach the other rows through it.

local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Rows = require('table.rows')
local M = ...

local RANGE = '^(%a+) (%d+) (%S+) (%S+) (%d+) (%d+);()'

local held = {} -- lease -> the pages of it that the caller holds
local function pages_held(number, holder)
  held[number] = held[number] or Leases.pages_held(number, holder)
  return held[number]
end

-- Restarts the time of the leases that this script has found to be held.
function M.renew()
  for number, pages in pairs(Items.has_lease_timeout() and held or {}) do
    local stage = pages[1] and not pages.is_renewed and Leases.group_of(pages[1])
    if stage then Leases.restart_clock(stage, number) end
    spend(stage and #pages or 0)
    pages.is_renewed = true
  end
end

-- Whether the caller holds a lease with all the rows that it began with.
local function is_intact(kind, number, holder)
  return kind ~= 'released' and #pages_held(number, holder) > 0 and recall('restaged') < tonumber(number)
end

-- Whether that holds for all of a call's leases, so that no row need be looked at.
function M.is_intact(guard)
  for kind, number, holder in string.gmatch(guard, '(%a+) (%d+) (%S+) [^;]*;') do
    spend(held[number] and 0.1 or 1)
    if work_left <= 0 or not is_intact(kind, number, holder) then return false end
  end
  return true
end

local function has_lost(span, kind, number, holder, stage)
  if kind == 'released' then return span.stages[stage] == Rows.LEASED or span.stages[stage] == Rows.DONE end
  return #pages_held(number, holder) == 0 or (span.restaged and span.restaged[stage] or 0) >= tonumber(number)
end

-- Notes that a span has been taken out of its lease, which goes on with its other rows.
function M.note_restaged(span, stage)
  span.restaged, Rows.changed[span] = span.restaged or {}, true
  span.restaged[stage] = recall('lease')
  remember('restaged', recall('lease'))
end

-- Does a page of the checking. Returns "lost" or "held", or nothing while there is more to check.
local function check(job)
  while job.guard do
    local kind, number, holder, stage, first, last, after = string.match(job.guard, RANGE, job.guard_at or 1)
    if not kind then break end
    if work_left <= 0 then return end
    spend(held[number] and 0.1 or 1)
    local from = job.guard_row or tonumber(first)
    local rows = is_intact(kind, number, holder) and 0 or math.min(last - from + 1, Items.page())
    Marks.spend_on(rows / 2)
    for row = from, from + rows - 1 do
      local span = Rows.span_at(row) or (Rows.group(Rows.number_at(row)) and {stages = {}})
      if span and has_lost(span, kind, number, holder, stage) then
        -- A reader that is told that its batch is lost will not end it, so the rest of the batch is given back.
        local left = kind == 'batch' and pages_held(number, holder) or {}
        if #left > 0 then Jobs.start_job('end_pages', Leases.end_pages_step, {pages = left, action = 'undo'}) end
        return 'lost'
      end
    end
    job.guard_row = rows > 0 and from + rows <= tonumber(last) and from + rows or nil
    if not job.guard_row then job.guard_at = after end
  end
  job.guard = nil
  return 'held'
end

-- A job's step that is only taken once the check has passed. A job that `renews` also restarts its leases' time.
function M.guarded(step)
  return function(job)
    local renews = job.renews and job.guard
    local verdict = check(job)
    if renews and verdict ~= 'lost' then M.renew() end
    if verdict == 'held' then return step(job) end
    return verdict and {'lost', 0}
  end
end

-- The stage of the first batch that a call is made under, if there is one.
function M.stage_of(guard) return string.match(';' .. guard, ';batch %d+ %S+ (%S+)') end
