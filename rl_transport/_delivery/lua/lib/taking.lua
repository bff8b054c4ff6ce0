-- The job behind take.lua. Its fields are that script's arguments, `team` if the caller is in one,
-- `ranks`, and `options`, which are for the object itself. The object's module `choose` provides:
--   admit(job)            begins a take, or returns the status that refuses it
--   prepare(job)          does one page of dropping stale items and the like; returns whether it is done
--   has_plenty(job)       whether the take gets the same even if no more items can come
--   plan(job)             how many units the take gets; or nil, and maybe a status. It sets `is_held_back` if only
--                         pacing keeps the take waiting.
--   pick(job)             takes out the next page: each rank's ids, or a range for a lone reader, and how many units
--   notes(job)            nil, or a word for each rank and, under `common`, one that all ranks are told
--   deliver(group, ids)   what a reader needs of items, as a list

local Choose = require('kind.choose')
local Ending = require('delivery.ending')
local Items = require('kind.items')
local Jobs = require('run.jobs')
local Leases = require('delivery.leases')
local Marks = require('delivery.marks')
local Seats = require('run.seats')
local Teams = require('delivery.teams')
local Waiters = require('delivery.waiters')
local Writers = require('delivery.writers')
local M = ...

local NO_LEASE = '-'

-- A decision is the outcome of a take for all ranks. A team stores it as text, which starts with a status. Any status
-- but "ok" may have one more word, its `detail`. "ok" is followed by these fields:
--   widest   the size of the largest share
--   leases   each rank's lease, or NO_LEASE
--   notes    the result of Choose.notes, if there is one
local function write_decision(decision)
  if type(decision) == 'string' then return decision end
  local text, notes = 'ok ' .. decision.widest .. ' ' .. table.concat(decision.leases, ' '), decision.notes
  return text .. ' ' .. (notes.common and notes.common .. ' ' or '') .. table.concat(notes, ' ')
end

local function parse_decision(text, ranks)
  local next_word = string.gmatch(text, '[^ ,]+')
  local status = next_word()
  if status ~= 'ok' then return {status = status, detail = next_word()} end
  local widest, leases, notes = next_word(), {}, {}
  for rank = 1, ranks do leases[rank] = next_word() end
  notes.common = next_word()
  for rank = 1, ranks do notes[rank] = next_word() end
  return {status = status, widest = widest, leases = leases, notes = notes}
end

local function no_leases(ranks)
  local leases = {}
  for rank = 1, ranks do leases[rank] = NO_LEASE end
  return leases
end

-- The decision for a take that gets no items.
local function without_items(job)
  local group = job.group
  -- Items that other readers hold may still be released, so the take waits for them before it reports the end. It does
  -- not wait if the caller holds items too, since two such readers would wait for each other for ever.
  if job.closing and not job.is_held_back
    and (job.team or recall('leased ' .. group) == 0 or call('EXISTS', Leases.holds(ME)) == 1)
    and not (job.complete and Items.may_return and Items.may_return(group)) then
    if job.complete and Items.note_end then Items.note_end(group) end
    return (job.complete and 'finished ' or 'workers_failed ') .. Items.ready(group)
  end
  if job.least == 0 then return {status = 'ok', widest = 0, leases = no_leases(job.ranks), notes = {}} end
  local need, ready = job.needs or job.least * job.ranks, Items.ready(group)
  local stays_full = state.is_full and ready == counter('items')
    and not (Items.will_free_room and Items.will_free_room())
  if not job.closing and ready < need and (need > Items.most_ready() or stays_full) then return 'full' end
  if job.give_up then return 'timeout' end
  need = job.fewest or need
  Waiters.wake_at(group, need)
  Seats.note_wait(job.is_held_back and 'pace' or 'items ' .. int(need) .. ' ' .. group)
  return 'waiting'
end

-- The places that hold a rank's share. Ranks that get nothing pad with the first rank's share, so they hold that too.
local function holders_of(job, rank)
  if not job.team then return {ME} end
  local holders = {}
  local function add(first, last)
    for place = (first - 1) * job.copies, last * job.copies - 1 do
      holders[#holders + 1] = job.team.name .. '/' .. place
    end
  end
  add(rank, rank)
  if rank == 1 then add(job.units + 1, job.ranks) end
  return holders
end

local granted -- the ids of the page that this script has leased last, as `number` and `ids`

-- Leases one more page. Returns the decision once all are leased.
local function lease_out(job)
  if job.dealt < job.units then
    local shares, units = Choose.pick(job)
    for rank = 1, job.ranks do
      local number = job.leases[rank] ~= NO_LEASE and job.leases[rank] or nil
      if shares and shares[rank] then
        job.leases[rank] = Leases.grant(job.group, job.team, holders_of(job, rank), shares[rank], number)
        granted = {number = job.leases[rank], ids = shares[rank]}
        job.sizes[rank] = job.sizes[rank] + Leases.size_of(shares[rank])
        Marks.spend_on(Leases.size_of(shares[rank]) + job.copies)
      elseif not shares and number then
        Jobs.start_job('end_pages', Leases.end_pages_step, {pages = Leases.page_names(number), action = 'undo'})
      end
    end
    if not shares then return 'again' end
    job.dealt = job.dealt + units
  end
  if job.dealt < job.units then return end
  local widest = 0
  for _, size in ipairs(job.sizes) do widest = math.max(widest, size) end
  return {status = 'ok', widest = widest, leases = job.leases, notes = Choose.notes(job) or {}}
end

-- The caller's own part of a team's decision.
function M.reply_to_take(job, decision)
  if type(decision) == 'string' then decision = parse_decision(decision, job.ranks) end
  if decision.status ~= 'ok' then return {decision.status, decision.detail or 0, 0, 0, 0, 0} end
  local rank = job.team and math.floor(job.team.place / job.copies) + 1 or 1
  local is_borrowed = decision.leases[rank] == NO_LEASE
  local number = decision.leases[is_borrowed and 1 or rank]
  local last_page = state.has_long_leases and call('ZRANGE', Leases.later_pages(number), -1, -1)[1] or 0
  if job.team and not is_borrowed then Leases.restart_clock(job.group, number) end
  return {'ok', number, is_borrowed and 1 or 0, decision.widest, Items.ready(job.group),
    decision.notes.common or '-', decision.notes[rank] or '-', last_page + 1}
end

-- The notes of the failures after which a group's wait cannot end, or nil.
local function failures_for(group, opened)
  local stranded = Items.stranded_by and Items.stranded_by(group, opened)
  return stranded and {stranded} or Writers.failures_since(opened, Items.suppliers and Items.suppliers(group))
end

function M.take_step(job)
  local decision
  if not job.units then
    if not Choose.prepare(job) then return end
    job.complete = Ending.is_finished() and not Items.coming(job.group) or false
    job.closing = job.complete
    if not job.complete and not Choose.has_plenty(job) then
      job.closing = failures_for(job.group, tonumber(job.opened)) ~= nil
    end
    job.units, decision = Choose.plan(job)
    job.dealt, job.leases, job.sizes = 0, {}, {}
    for rank = 1, job.units and job.ranks or 0 do job.leases[rank], job.sizes[rank] = NO_LEASE, 0 end
    if not job.units then decision = decision or without_items(job) elseif work_left <= 0 then return end
  end
  decision = decision or lease_out(job)
  if not decision then return end
  if job.team and decision ~= 'waiting' and decision ~= 'again' then
    Teams.decide(job.team, write_decision(decision))
  end
  return M.reply_to_take(job, decision)
end

-- The `details` of take.lua's reply. A lease of several pages has none, and is read through deliver.lua instead.
function M.take_details(words)
  local status, number, pages = string.match(words, '^(%S+) (%S+) .* (%d+)$')
  if status == 'ok' and pages == '1' and granted and granted.number == number then
    return Choose.deliver(args.group, granted.ids)
  end
  if status == 'workers_failed' then return failures_for(args.group, 0) or Writers.latest_failures(0) end
  local page = status == 'ok' and pages == '1' and Leases.page_of(number)
  return page and Choose.deliver(page.group, page.ids) or {}
end
