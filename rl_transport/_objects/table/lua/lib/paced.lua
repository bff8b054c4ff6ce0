-- A table's side of pacing.lua. Two stages take with a version: `state.generator`, whose takes admit groups, and
-- `state.trainer`. In a take, `job.role` says which of the two it is, if either.
--
-- A group that has been admitted has `admitted`: the version that it was taken with, or a lower one of its rows.
-- `filed` is "place version", for how pacing knows it now. The place is "reserved", "due", or "taken" by the trainer.

local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Pacing = require('delivery.pacing')
local Rows = require('table.rows')
local M = ...

-- Brings `admitted` up to date too. A group that comes back before anything was written to it gives its place up.
local function place_of(group, spans)
  local is_begun, is_to_come, trainer = false, not state.trainer, state.trainer or ''
  for _, span in ipairs(spans) do
    local version, status = span.version, span.stages[state.generator]
    if version and tonumber(version) < tonumber(group.admitted) then group.admitted = version end
    is_begun = is_begun or version or status == Rows.LEASED or status == Rows.DONE
    is_to_come = is_to_come or span.stages[trainer] == Rows.UNREADY or span.stages[trainer] == Rows.WAITING
  end
  if is_begun then return not is_to_come and 'taken' or group.absent[trainer] == 0 and 'due' or 'reserved' end
  group.admitted, group.top = nil, nil
  call('ZREM', Rows.VERSIONS, group.id)
end

local function rank_again(group, spans)
  for _, span in ipairs(spans) do
    for stage, status in pairs(span.stages) do
      if status == Rows.WAITING then
        call('ZADD', Rows.waiting_spans(stage), 'XX', Rows.rank_of(span, group), pad(span.first))
        call('ZADD', Rows.whole_groups(stage), 'XX', Rows.rank_of(group, group), pad(group.number))
      end
    end
  end
end

-- Returns whether the group has given up its place.
local function refile(group, is_stored)
  local spans = is_stored and Rows.spans_in(group) or {}
  local place = is_stored and group.admitted and place_of(group, spans) or nil
  local before, version = string.match(group.filed or '', '^(%a+) (%d+)$')
  if place == before and group.admitted == version then return false end
  group.filed = place and place .. ' ' .. group.admitted
  if before and before ~= 'taken' then call('ZREM', before == 'due' and Pacing.DUE or Pacing.RESERVED, group.id) end
  if place and place ~= 'taken' then
    call('ZADD', place == 'due' and Pacing.DUE or Pacing.RESERVED, group.admitted, group.id)
    if before == 'taken' then Pacing.note_taken(-1) end
  end
  if group.admitted ~= version then rank_again(group, spans) end
  return not place and before and before ~= 'taken'
end

-- Tells pacing of the groups that this script has changed.
function M.settle()
  local has_room = false
  for entry, is_stored in pairs(Rows.changed) do
    if (entry.admitted or entry.filed) and refile(entry, is_stored) then has_room = true end
  end
  if not has_room then return end
  Pacing.wake_workers()
  if state.trainer then wake('data:' .. state.trainer) end -- it may have been waiting for that group
end

-- Both stages only pass a version. The generator is known by its rows, which have none yet when it first takes them.
local function role_of(stage)
  if state.generator then return state.generator == stage and 'generator' or 'trainer' end
  local first = call('ZRANGE', Rows.waiting_spans(stage), 0, 0)[1]
  return first and (Rows.span_at(first + 0).version and 'trainer' or 'generator')
end

-- Limits the take to the groups that may begin, and those that have been admitted before and have come back.
local function admit_generator(job)
  remember('generator', job.group)
  if state.trainer == job.group then remember('trainer', nil) end
  local size, version = limit('group_size'), tonumber(job.version)
  local room, current, is_outdated = Pacing.room_for(version)
  if version <= current and current <= version + limit('max_lag') then
    local key = size > 1 and Rows.whole_groups(job.group) or Rows.waiting_spans(job.group)
    room = room + call('ZCOUNT', key, '-inf', Rows.AFTER_ADMITTED)
  end
  local most = math.floor(room / job.ranks) * size
  if most > 0 then job.most, job.least = math.min(job.most, most), math.min(job.least, most) end
  job.is_refused, job.outdated_by = most == 0, is_outdated and int(current) or nil
end

local function admit_trainer(job)
  local version = tonumber(job.version)
  if state.trainer ~= job.group then
    if state.trainer and not Pacing.has_trainer_left() then return 'other_trainer ' .. state.trainer end
    job.unsorted = {Pacing.RESERVED, Pacing.DUE}
  end
  local has_gone_back
  has_gone_back, job.is_afresh = Pacing.follow_trainer(job.group, version, tonumber(job.opened))
  if has_gone_back then job.max_version = int(math.min(version, tonumber(job.max_version or version))) end
  job.min_version = job.min_version or int(version - limit('max_lag'))
end

-- Returns a status if the take is refused.
function M.admit(job)
  if not (job.version and Pacing.is_paced()) then return end
  if state.generator then M.settle() end
  job.role = role_of(job.group)
  if job.role == 'generator' then return admit_generator(job) end
  return job.role and admit_trainer(job)
end

-- Which groups are due could not be told before the trainer was known. Sorts a page of them, or says that it is done.
function M.prepare(job)
  if not (job.unsorted and job.unsorted[1]) then return true end
  local most = math.ceil(PAGE / 4 / limit('group_size'))
  local flat, is_last = Jobs.next_of_scan(job, 'ZSCAN', job.unsorted[1], most)
  for i = 1, #flat, 2 do
    local group = Rows.group(Rows.number_of(flat[i]))
    if group then Rows.changed[group] = true end
  end
  Marks.spend_on(#flat + 1)
  if is_last then table.remove(job.unsorted, 1) end
  if #flat > 0 then M.settle() end
  return false
end

-- Whether no more groups can come to a stage before the trainer has moved on. It must then make do with those it has.
function M.is_exhausted(job)
  local current = math.max(recall('version'), recall('newest'))
  if not (state.generator and Pacing.is_paced()) or Pacing.room_for(current) > 0 then return false end
  if job.role == 'trainer' then return job.max_tokens and call('EXISTS', Pacing.RESERVED) == 0 end
  for _, stage in ipairs(Rows.stages()) do
    if stage ~= job.group and stage ~= state.trainer and Rows.rows_in(stage, Rows.LEASED) > 0 then return false end
  end
  return job.group ~= state.generator and job.group ~= state.trainer
end

-- Has pacing's say on the trainer's plan, which is for `units` groups or for none.
function M.check_plan(job, units)
  if job.role ~= 'trainer' or job.closing or not state.generator then return units end
  local version = tonumber(job.version)
  if units then return not Pacing.crowds_out_reservation(units, version) and units or nil end
  local least = job.max_tokens and math.min(job.least, 1) or math.ceil(job.least / limit('group_size'))
  return nil, least > 0 and Pacing.is_overdrawn(least * job.ranks, version) and 'overdrawn' or nil
end

function M.note_leased(job, group)
  if job.role == 'generator' and tonumber(job.version) < (tonumber(group.admitted or '') or math.huge) then
    group.admitted = job.version
  end
  if job.role == 'generator' then Rows.raise_top(group, job.version) end
  if state.trainer == job.group and job.whole then Pacing.note_taken(1) end
end
