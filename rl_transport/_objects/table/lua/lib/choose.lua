-- Which rows a stage gets, and how they are shared out. A unit is a whole group or a single row, as a list of
-- spans.
-- A take's first option is JSON: `columns`, and those that `admit` copies into the job. A version may follow.

local Items = require('table.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Paced = require('table.paced')
local Reading = require('table.reading')
local Rows = require('table.rows')
local Staleness = require('table.staleness')
local Supply = require('table.supply')
local Tokens = require('table.tokens')
local Writers = require('delivery.writers')
local M = ...

function M.unit_size(job) return job.whole and limit('group_size') or 1 end
local function units_in_a_page(job) return math.ceil(Items.page() / M.unit_size(job)) end

-- Lists `most` units, after the `first` so many, and says how many it has found. Single rows are cut out of their
-- spans, so those that have been listed before have one place each among the waiting. With `may_join`, a span stays as
-- it is, and stands for as many units as it has rows.
function M.waiting_units(job, first, most, may_join)
  local stage, units, found = job.group, {}, 0
  local key = M.unit_size(job) > 1 and Rows.whole_groups(stage) or Rows.waiting_spans(stage)
  for i, padded in ipairs(call('ZRANGE', key, int(first), int(first + most - 1))) do
    if M.unit_size(job) > 1 then
      units[i], found = {}, i
      for _, span in ipairs(Rows.spans_in(Rows.group(padded + 0))) do
        if span.stages[stage] == Rows.WAITING then table.insert(units[i], span) end
      end
    else
      local span = found < most and Rows.span_at(padded + 0)
      while span do
        local rows = may_join and math.min(span.rows, most - found) or 1
        units[#units + 1], found = {span}, found + rows
        span = rows < span.rows and Rows.cut(span, rows)
        if found == most then break end
      end
    end
  end
  return units, found
end

function M.units_ready(job)
  return M.unit_size(job) > 1 and call('ZCARD', Rows.whole_groups(job.group)) or Items.ready(job.group)
end

-- Adds its rows to `ids`, and returns that.
function M.lease_unit(stage, unit, ids)
  for _, span in ipairs(unit) do Rows.set_status(span, stage, Rows.LEASED) end
  return Rows.ids_of(unit, ids)
end

function M.must_inspect(job) return job.min_version or job.max_version or job.token_columns or job.redo end

function M.reconsider_step(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', Rows.ROWS, Items.page())
  for i = 1, #flat, 2 do
    local span = tonumber(flat[i]) and Rows.span_at(flat[i] + 0)
    if span then Rows.reconsider(span, job.stage) end
  end
  Marks.spend_on(#flat / 2)
  return is_last
end

local function first_not_among(known, columns)
  local listed = ' ' .. table.concat(known, ' ') .. ' '
  for _, column in ipairs(columns) do
    if not string.find(listed, ' ' .. column .. ' ', 1, true) then return 'not_needed ' .. column end
  end
end

-- Returns a status if the stage cannot be read with these columns. A stage that is declared as '*' needs them from now
-- on, so all its rows are checked again.
local function adopt_columns(stage, columns)
  if not Marks.has_group(stage) then return 'no_stage' end
  if not columns then return not Rows.needs(stage) and 'no_columns' end
  if Rows.declared[stage] ~= '*' then
    return first_not_among(Rows.declared[stage], columns)
  elseif state['needs ' .. stage] ~= table.concat(columns, ' ') then
    remember('needs ' .. stage, table.concat(columns, ' '))
    Rows.needed[stage] = columns
    Jobs.start_job('reconsider', M.reconsider_step, {stage = stage})
  end
end

function M.note_reader(stage) call('HSET', PREFIX .. 'seat:' .. ME, 'group', stage, 'takes ' .. stage, '1') end

local COPIED = {'whole', 'pad', 'balance', 'min_version', 'max_version', 'redo', 'max_tokens', 'token_columns',
  'can_update'}

function M.admit(job)
  local options = cjson.decode(job.options[1])
  for _, name in ipairs(COPIED) do job[name] = options[name] end
  if job.most % M.unit_size(job) ~= 0 then return 'not_whole ' .. M.unit_size(job) end
  if #Items.groups() == 0 and counter('produced') == 0 then return end -- the stages are yet to be declared
  if job.redo and not Marks.has_group(job.redo) then return 'no_redo_stage' end
  local refused = adopt_columns(job.group, options.columns)
    or (job.token_columns and first_not_among(Rows.needs(job.group), job.token_columns))
  if refused then return refused end
  -- Whoever takes rows may be about to write to them.
  if call('HSETNX', Writers.WRITERS, ME, 0) == 1 then Supply.forget_failures({job.group}) end
  M.note_reader(job.group)
  if job.redo and job.redo ~= job.group then Supply.note_redo(job.group, job.redo) end
  Leases.end_overdue(job.group)
  job.version = job.options[2]
  refused = Paced.admit(job)
  if refused then return refused end
  Staleness.note_fresh_start(job)
  job.is_inspecting = M.must_inspect(job)
  if job.is_inspecting then job.seen, job.stale, job.leased = 0, {}, {} end
  if job.max_tokens then Tokens.begin(job, job.most / M.unit_size(job)) end
end

-- Goes through the units at the front, to find the stale ones and to weigh the others. With a token budget, `count` may
-- be far more than fits, so it looks at a few units first and then at more and more.
function M.prepare(job)
  if not Paced.prepare(job) then return false end
  if not job.is_inspecting or job.is_refused then return true end
  if not Staleness.deal_with_stale(job) then return false end
  local wanted = job.most / M.unit_size(job) * job.ranks - job.seen
  local most = math.min(units_in_a_page(job), wanted)
  if job.max_tokens then most = math.min(most, math.max(8 * job.ranks, math.ceil(job.seen / 2))) end
  local units = M.waiting_units(job, job.seen, most)
  Marks.spend_on(#units * M.unit_size(job) / 2)
  local stale = Staleness.find_stale(job, units)
  if stale > 0 then
    if M.unit_size(job) < limit('group_size') then -- rows that have been seen may go with their groups
      job.seen = job.max_tokens and 0 or math.max(0, job.seen - stale * (limit('group_size') - 1))
      if job.max_tokens then Tokens.begin(job, job.most) end
    end
    return false
  end
  job.seen = job.seen + #units
  job.uncountable = job.token_columns and Tokens.first_uncountable(units, job.token_columns)
  if job.uncountable then return true end
  return (job.max_tokens and Tokens.add_units(job, units)) or #units < most or #units == wanted
end

local function plan_by_tokens(job, size, is_last_chance)
  if not job.is_filled then Tokens.share_out(job) end
  local units, ready = #job.rank_of, Items.ready(job.group)
  if units >= (job.closing and job.pad and 1 or job.ranks) and (is_last_chance or job.is_filled
    or units >= math.ceil(job.least / size) * job.ranks or Tokens.are_all_full(job) or Supply.is_stuck(job)) then
    return units
  end
  -- Any new group may fill the budget. Each look weighs all rows again, so with many it waits for a few more at once.
  job.needs, job.fewest = size * job.ranks, ready + 1 + (Supply.has_no_room() and 0 or math.floor(ready / 32))
end

local function plan_by_count(job, size, is_last_chance)
  local least = is_last_chance and (job.pad and 1 or job.ranks) or math.ceil(job.least / size) * job.ranks
  if state.has_partials then job.fewest = least end -- a group may be down to one row
  if state.generator and not job.role then job.fewest = 1 end -- any group may be the last that pacing admits
  local units = math.min(job.most / size * job.ranks, M.units_ready(job))
  if units >= least then return job.pad and units or units - units % job.ranks end
end

function M.has_plenty() return false end

function M.plan(job)
  if not Marks.has_group(job.group) then return end
  if job.uncountable then return nil, 'uncountable ' .. job.uncountable end
  if job.is_refused then
    job.is_held_back, job.fewest = M.units_ready(job) > 0, Items.ready(job.group) + 1
    local is_hopeless = job.is_held_back and job.outdated_by and not job.can_update and job.least > 0
    return nil, is_hopeless and 'outdated ' .. job.outdated_by or nil
  end
  if state.generator then Paced.settle() end
  local plan = job.max_tokens and plan_by_tokens or plan_by_count
  local units = plan(job, M.unit_size(job), job.closing)
  if not units and (Supply.must_take_short(job) or Paced.is_exhausted(job)) then
    units = plan(job, M.unit_size(job), true)
  end
  if units and job.token_columns then Tokens.begin_notes(job, units * M.unit_size(job)) end
  return Paced.check_plan(job, units)
end

-- Gives each unit its rank: heaviest first, each to the lightest share that is not full.
local function balance(job, units)
  if not job.loads then
    job.loads, job.counts = {}, {}
    for rank = 1, job.ranks do job.loads[rank], job.counts[rank] = 0, 0 end
  end
  local loads, counted, order, full = job.loads, job.counts, {}, (job.dealt + #units) / job.ranks
  for position, unit in ipairs(units) do
    order[position], unit.weight, unit.position = unit, 1 + Tokens.weigh(unit, job.balance), position
  end
  table.sort(order, function(a, b) return a.weight > b.weight or (a.weight == b.weight and a.position < b.position) end)
  for _, unit in ipairs(order) do
    local lightest
    for rank = 1, job.ranks do
      if counted[rank] < full and (not lightest or loads[rank] < loads[lightest]) then lightest = rank end
    end
    loads[lightest], counted[lightest], unit.rank = loads[lightest] + unit.weight, counted[lightest] + 1, lightest
  end
  spend(#units * job.ranks / 128)
end

function M.pick(job)
  local is_balanced, left = job.ranks > 1 and #job.balance > 0 and not job.rank_of, job.units - job.dealt
  local most = math.min(left, units_in_a_page(job), is_balanced and math.ceil(128 * PAGE / job.ranks) or left)
  if most < left and most > job.ranks then most = most - most % job.ranks end
  local shares, units, found = {}, M.waiting_units(job, 0, most, job.ranks == 1)
  if found < most then return end
  if is_balanced then balance(job, units) end
  for position, unit in ipairs(units) do
    local rank = job.rank_of and job.rank_of[job.dealt + position] or unit.rank
      or (job.dealt + position - 1) % job.ranks + 1
    if job.tokens then Tokens.note_unit(job, rank, unit) end
    if state.generator then Paced.note_leased(job, unit[1].group) end
    shares[rank] = M.lease_unit(job.group, unit, shares[rank] or {})
  end
  return shares, most
end

function M.notes(job) return job.tokens and Tokens.notes(job) end

function M.deliver(stage, ids)
  return Reading.cells_for(ids, cjson.decode(ARGV[REST]).columns or Rows.needs(stage) or {}, stage)
end
