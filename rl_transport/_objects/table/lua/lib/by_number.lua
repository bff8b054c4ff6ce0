-- The jobs of the calls that name their rows. Those rows are each job's input.

local Cells = require('table.cells')
local Dropping = require('table.dropping')
local Guard = require('table.guard')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Ranges = require('delivery.ranges')
local Rows = require('table.rows')
local Trimming = require('table.trimming')
local M = ...

local function next_rows(job)
  local ids, is_last = Jobs.next_input(job, Items.page())
  Marks.spend_on(#ids)
  return ids, is_last
end

-- Puts the input into a set, so that leases can be searched for it. Returns the set once it is whole.
local function named_rows(job)
  if job.is_listed then return Jobs.scratch(job, 'named') end
  local ids, is_last = Jobs.next_input(job, PAGE)
  spend(#ids / 4)
  in_pieces('SADD', Jobs.scratch(job, 'named'), ids)
  if is_last then job.is_listed, job.at = true, 0 end
end

-- Goes through the rows twice: first to check that all of them can be leased, and then to lease them.
function M.claim_step(job)
  local ids, is_last = next_rows(job)
  if job.is_checked then
    for _, span in ipairs(Rows.spans_of(ids)) do Rows.set_status(span, job.stage, Rows.LEASED) end
    job.number = Leases.grant(job.stage, nil, {ME}, ids, job.number)
    return is_last and {'ok', job.number}
  end
  if #Items.present(ids) < #ids then return {'refused'} end
  for _, id in ipairs(ids) do
    local status = Rows.span_at(id + 0).stages[job.stage]
    if status ~= Rows.WAITING and (status ~= Rows.UNREADY or Rows.needs(job.stage)) then return {'refused'} end
  end
  if is_last then job.is_checked, job.at = true, 0 end
end

M.drop_step = Guard.guarded(function(job)
  for _, id in ipairs(Jobs.input_at(job, job.at, PAGE)) do
    if work_left <= 0 then return end
    Dropping.drop_group(Rows.number_at(id + 0), job.outcome)
    job.at = job.at + 1
  end
  return job.at == job.size and {'ok'}
end)

M.erase_step = Guard.guarded(function(job)
  local ids, is_last = next_rows(job)
  for _, span in ipairs(Rows.spans_of(ids)) do
    if call('SISMEMBER', Marks.RETAINED, span.id) == 0 then
      for _, column in ipairs(job.columns) do
        if span.cells[column] then Cells.erase(span, column) end
      end
      Rows.changed[span] = true
      Rows.reconsider_everywhere(span)
    end
  end
  return is_last and {'ok'}
end)

-- First searches all leases for the rows, and then gives back the leases that it has found.
M.reissue_step = Guard.guarded(function(job)
  local named = named_rows(job)
  if not named then return end
  if job.is_searched then
    local name = call('SPOP', Jobs.scratch(job, 'found'))
    if not name then return {'ok', job.total} end
    local page = Leases.page_of(name)
    if page then
      job.total = job.total + #page.ids
      Leases.give_back(page, true)
    end
    return
  end
  local found
  found, job.is_searched = Leases.next_wanted_leases(job, function(page)
    if job.stage ~= '' and page.group ~= job.stage then return false end
    for _, is_named_row in ipairs(in_pieces('SMISMEMBER', named, page.ids)) do
      if is_named_row == 1 then return true end
    end
  end)
  if #found > 0 then in_pieces('SADD', Jobs.scratch(job, 'found'), found) end
end)

local function take_out_of_page(page, named)
  local left = {}
  for i, is_named_row in ipairs(in_pieces('SMISMEMBER', named, page.ids)) do
    if is_named_row == 0 then left[#left + 1] = page.ids[i] end
  end
  if #left == 0 then
    Leases.delete_page(page)
  elseif #left < #page.ids then
    Leases.count_leased(page.group, page.team, #left - #page.ids)
    Leases.save_page(page.name, page.group, page.team, page.holders, left)
  end
end

M.restage_step = Guard.guarded(function(job)
  local named, stage = named_rows(job), job.stage
  if not named then return end
  if not job.is_searched then
    local pages
    pages, job.is_searched = Leases.next_pages(job)
    for _, page in ipairs(pages) do
      if page.group == stage then take_out_of_page(page, named) end
    end
    return
  end
  local listed, is_last = next_rows(job)
  local ids, spans = Items.present(listed), Rows.spans_of(listed)
  Leases.forget_uncommitted(stage, ids)
  for _, span in ipairs(spans) do
    if span.stages[stage] == Rows.LEASED then Guard.note_restaged(span, stage) end
  end
  if job.done then
    Items.close(stage, ids)
    Marks.mark(stage, Marks.still_open(stage, ids), 'consumed')
  else
    Marks.mark(stage, ids, nil)
    local restored = {}
    for _, span in ipairs(spans) do
      Trimming.restore(span.group, stage, restored)
      span.tries[stage], Rows.changed[span] = nil, true
      Rows.set_status(span, stage, Rows.UNREADY)
      Rows.reconsider(span, stage)
    end
    for _, span in ipairs(restored) do Rows.reconsider_everywhere(span) end
  end
  return is_last and {'ok'}
end)

-- Marks the groups of a table that has been cleared as freed. `job.scratch.cleared` is its former hash of rows.
function M.free_cleared_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', job.scratch.cleared, PAGE / 4)
  local size = limit('group_size')
  for i = 1, #flat, 2 do
    local group = tonumber(string.match(flat[i], '^g(%d+)') or '')
    if group then Ranges.mark_freed(group * size, (group + 1) * size - 1) end
    spend(group and 2 or 0.25)
  end
  return is_last
end

-- Marks the ranges of groups in its input as freed. Then it drops those of them that a feeder has added already.
function M.skip_step(job)
  local size = limit('group_size')
  if job.at < job.size then
    local bounds = Jobs.input_at(job, job.at, 2)
    local first, last = bounds[1] * size, (bounds[2] + 1) * size - 1
    -- A range may cover very many that are freed already, so it takes them in a page at a time.
    local covered = call('ZRANGEBYSCORE', Ranges.FREED, int(first), int(last), 'WITHSCORES', 'LIMIT', 0, PAGE / 4)
    if #covered == PAGE / 2 then last = tonumber(covered[#covered]) else job.at = job.at + 2 end
    Ranges.mark_freed(first, last)
    return spend(1 + #covered / 2)
  end
  job.found = job.found or {}
  if #job.found > 0 then return Dropping.drop_group(Rows.number_of(table.remove(job.found)), 'dropped_duplicate') end
  if job.is_scanned then return {'ok'} end
  local flat
  flat, job.is_scanned = Jobs.next_of_scan(job, 'HSCAN', Rows.ROWS, math.ceil(Items.page() / 4))
  for i = 1, #flat, 2 do
    local group = tonumber(string.match(flat[i], '^g(%d+)') or '')
    if group and (Ranges.freed_until(group * size) or -1) >= (group + 1) * size - 1 then
      job.found[#job.found + 1] = flat[i]
    end
  end
  spend(#flat / 2)
end

function M.clear_metrics_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', OBJECT .. 'metrics', PAGE)
  for i = 1, #flat, 2 do call('UNLINK', OBJECT .. 'metric:' .. flat[i]) end
  spend(#flat / 2)
  return is_last and call('UNLINK', OBJECT .. 'metrics')
end
