-- The job behind take.lua. Its fields are that script's arguments, `team` if the caller is in one,
-- `ranks`, and `options`, which are for the object itself. The object's module `choose` provides:
--   admit(job)            begins a take, or returns the status that refuses it
--   prepare(job)          does one page of dropping stale items and the like; returns whether it is done
--   plan(job)             how many units the take gets; or nil, and maybe a status
--   pick(job)             takes out the next page: each rank's ids, and how many units
--   notes(job)            nil, or a word that all ranks are told and then one for each rank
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

-- The outcome of a take that gets no items.
local function without_items(job)
  local group = job.group
  -- Items that other readers hold may still be released, so the take waits for them before it reports the end. It does
  -- not wait if the caller holds items too, since two such readers would wait for each other for ever.
  if job.closing and (job.team or recall('leased ' .. group) == 0 or call('EXISTS', Leases.holds(ME)) == 1)
    and not (job.complete and Items.may_return and Items.may_return(group)) then
    if job.complete and Items.note_end then Items.note_end(group) end
    return (job.complete and 'finished ' or 'workers_failed ') .. Items.ready(group)
  end
  if job.least == 0 then return 'ok 0' .. string.rep(' -', job.ranks) end
  local need, ready = job.needs or job.least * job.ranks, Items.ready(group)
  if not job.closing and ready < need
    and (need > Items.most_ready() or (state.is_full and ready == counter('items'))) then return 'full' end
  if job.give_up then return 'timeout' end
  need = job.fewest or need
  Waiters.wake_at(group, need)
  Seats.note_wait('items ' .. int(need) .. ' ' .. group)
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

-- Leases one more page. Returns the outcome once all are leased.
local function lease_out(job)
  if job.dealt < job.units then
    local shares, units = Choose.pick(job)
    for rank = 1, job.ranks do
      local number = job.leases[rank] ~= '-' and job.leases[rank] or nil
      if shares and shares[rank] then
        job.leases[rank] = Leases.grant(job.group, job.team, holders_of(job, rank), shares[rank], number)
        job.sizes[rank] = job.sizes[rank] + #shares[rank]
        Marks.spend_on(#shares[rank] + job.copies)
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
  return 'ok ' .. widest .. ' ' .. table.concat(job.leases, ' ') .. ' ' .. table.concat(Choose.notes(job) or {}, ' ')
end

-- The caller's own part of a team's decision.
function M.reply_to_take(job, decision)
  local words = split(decision)
  if words[1] ~= 'ok' then return {words[1], words[2] or 0, 0, 0, 0, 0} end
  local rank = job.team and math.floor(job.team.place / job.copies) or 0
  local own = words[3 + rank]
  local number = own == '-' and words[3] or own
  local last_page = call('ZRANGE', Leases.later_pages(number), -1, -1)[1] or 0
  if job.team and own ~= '-' then Leases.restart_clock(job.group, number) end
  return {'ok', number, own == '-' and 1 or 0, words[2], Items.ready(job.group), words[3 + job.ranks] or '-',
    words[4 + job.ranks + rank] or '-', last_page + 1}
end

function M.take_step(job)
  local decision
  if not job.units then
    if not Choose.prepare(job) then return end
    job.complete = Ending.is_finished() and not Items.coming(job.group) or false
    local suppliers = Items.suppliers and Items.suppliers(job.group)
    job.closing = job.complete or Writers.failures_since(tonumber(job.opened), suppliers) ~= nil
    job.units, decision = Choose.plan(job)
    job.dealt, job.leases, job.sizes = 0, {}, {}
    for rank = 1, job.units and job.ranks or 0 do job.leases[rank], job.sizes[rank] = '-', 0 end
    if not job.units then decision = decision or without_items(job) elseif work_left <= 0 then return end
  end
  decision = decision or lease_out(job)
  if not decision then return end
  if job.team and decision ~= 'waiting' and decision ~= 'again' then Teams.decide(job.team, decision) end
  return M.reply_to_take(job, decision)
end

-- The `details` of take.lua's reply. A lease of several pages has none, and is read through deliver.lua instead.
function M.take_details(words)
  local status, number, pages = string.match(words, '^(%S+) (%S+) .* (%d+)$')
  if status == 'workers_failed' then return Writers.latest_failures(0) end
  local page = status == 'ok' and pages == '1' and Leases.page_of(number)
  return page and Choose.deliver(page.group, page.ids) or {}
end
