-- Items that have been handed to readers. A holder is a seat, or a place in a team.
--
-- A lease is stored in pages, so that no script has to read all of a large one. The first page has
-- the lease's number as its name, and the others are "number.1", "number.2" and so on.

local Ending = require('delivery.ending')
local Items = require('kind.items')
local Jobs = require('run.jobs')
local Ledger = require('payload.ledger')
local Marks = require('delivery.marks')
local Teams = require('delivery.teams')
local Waiters = require('delivery.waiters')
local Writers = require('delivery.writers')
local M = ...

-- page -> "group team holders ids". It ends when each of its holders has acknowledged it. Consecutive ids may be given
-- as a range, which is "first-last" there, and a table with `first` and `last` here.
M.LEASES = OBJECT .. 'leases'
function M.holds(holder) return OBJECT .. 'holds:' .. holder end
function M.later_pages(number) return OBJECT .. 'pages:' .. number end -- their indices
-- What a named team has been given and has not committed: id -> the step.
function M.uncommitted(team) return OBJECT .. 'uncommitted:' .. team end
-- Where leases can time out: page -> when it was handed out.
local function times(group) return OBJECT .. 'leased_at:' .. group end

M.NO_TEAM = ':'

-- A named team's leases are not counted for the group, since they outlive their reader and nobody should wait for them.
function M.count_leased(group, team, amount)
  count('in_flight', amount)
  if Teams.is_named(team) then return end
  remember('leased ' .. group, recall('leased ' .. group) + amount)
  if Ending.is_finished() and recall('leased ' .. group) == 0 then wake('data') end
end

function M.size_of(ids) return ids.last and ids.last - ids.first + 1 or #ids end

function M.save_page(name, group, team, holders, ids)
  local listed = ids.last and string.format('%d-%d', ids.first, ids.last) or table.concat(ids, ' ')
  call('HSET', M.LEASES, name, group .. ' ' .. team .. ' ' .. table.concat(holders, ',') .. ' ' .. listed)
end

-- Without a `name`, the page begins a lease. Returns the name.
function M.add_page(name, group, team, holders, ids)
  if not name then
    remember('lease', recall('lease') + 1)
    name = state.lease
  end
  M.save_page(name, group, team, holders, ids)
  for i = 1, #holders do call('SADD', M.holds(holders[i]), name) end
  M.count_leased(group, team, M.size_of(ids))
  return name
end

-- Adds a page to a lease or, without `number`, begins one. Returns the lease's number.
function M.grant(group, team, holders, ids, number)
  local index, team_name = number and int(call('ZCARD', M.later_pages(number)) + 1), team and team.name or M.NO_TEAM
  if index then
    call('ZADD', M.later_pages(number), index, index)
    remember('has_long_leases', 1) -- spares other objects a command
  end
  local name = M.add_page(index and number .. '.' .. index, group, team_name, holders, ids)
  Waiters.note_change()
  if Items.lease_timeout then call('ZADD', times(group), int(now()), name) end
  if Teams.is_named(team_name) then
    local scored = {}
    for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = team.step, id end
    in_pieces('ZADD', M.uncommitted(team_name), scored)
    call('SADD', OBJECT .. 'named_teams', team_name)
  end
  return number or name
end

-- Without `ids` yet, if it has a `range`.
local function parse_briefly(name, text)
  local group, team, holders, ids = string.match(text or '', '^(%S+) (%S+) (%S+) (.*)$')
  if not group then return end
  local page = {name = name, group = group, team = team, holders = split(holders)}
  local first, last = string.match(ids, '^(%d+)%-(%d+)$')
  if first then page.range = {first = tonumber(first), last = tonumber(last)} else page.ids = split(ids) end
  return page
end

local function with_ids(page)
  if page and not page.ids then
    page.ids = {}
    for id = page.range.first, page.range.last do page.ids[#page.ids + 1] = int(id) end
  end
  return page
end

local function parse_page(name, text) return with_ids(parse_briefly(name, text)) end

function M.group_of(name) return string.match(call('HGET', M.LEASES, name) or '', '^%S+') end
function M.number_of(page_name) return string.match(page_name, '^%d+') end
function M.brief_page_of(name) return parse_briefly(name, call('HGET', M.LEASES, name)) end
function M.page_of(name) return with_ids(M.brief_page_of(name)) end

function M.page_names(number)
  local names = {number}
  if not state.has_long_leases then return names end
  for i, index in ipairs(call('ZRANGE', M.later_pages(number), 0, -1)) do names[i + 1] = number .. '.' .. index end
  return names
end

-- A page of the group's that has been out for too long.
local function overdue_page(group)
  local seconds = Items.lease_timeout and Items.lease_timeout(group)
  return seconds and call('ZRANGEBYSCORE', times(group), '-inf', int(now() - seconds * 1e6), 'LIMIT', 0, 1)[1]
end

local function is_overdue(name)
  local group = M.group_of(name)
  local seconds = Items.lease_timeout(group)
  local since = seconds and call('ZSCORE', times(group), name)
  return since and tonumber(since) <= now() - seconds * 1e6
end

-- For a renewal, and for a rank's share. That is set aside when the first rank takes the step, but its time runs from
-- when its own rank gets it.
function M.restart_clock(group, number)
  for _, name in ipairs(Items.lease_timeout and M.page_names(number) or {}) do
    call('ZADD', times(group), 'XX', int(now()), name)
  end
end

-- For status: the group, for how long the page has been out, its holder's seat, how many items it has, and the first.
function M.describe_oldest(group)
  local name, since = unpack(call('ZRANGE', times(group), 0, 0, 'WITHSCORES'))
  local page = name and M.page_of(name)
  if not page then return end
  local place = string.match(page.holders[1], '/(%d+)$')
  local seat = place and (call('HGET', Teams.team_key(page.team), 'seat ' .. place) or '') or page.holders[1]
  return {group, int(now() - tonumber(since)), seat, #page.ids, page.ids[1]}
end

-- The names of those pages of a lease that a holder still has.
function M.pages_held(number, holder)
  local names, held = M.page_names(number), {}
  for i, is_held in ipairs(in_pieces('SMISMEMBER', M.holds(holder), names)) do
    if is_held == 1 then held[#held + 1] = names[i] end
  end
  local can_time_out = Items.lease_timeout and Items.has_lease_timeout()
  return can_time_out and held[1] and is_overdue(held[1]) and {} or held
end

-- A few of the pages of all leases, and whether they are the last.
function M.next_pages(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', M.LEASES, 2)
  local pages = {}
  for i = 1, #flat, 2 do
    pages[#pages + 1] = parse_page(flat[i], flat[i + 1])
    spend(1 + #pages[#pages].ids / 4)
  end
  return pages, is_last
end

-- Searches a few pages. Returns the names of all pages of each lease that has a wanted one, and whether the search has
-- ended.
function M.next_wanted_leases(job, is_wanted)
  local names, pages, is_last = {}, M.next_pages(job)
  for _, page in ipairs(pages) do
    if is_wanted(page) then
      for _, name in ipairs(M.page_names(M.number_of(page.name))) do names[#names + 1] = name end
    end
  end
  return names, is_last
end

function M.delete_page(page)
  call('HDEL', M.LEASES, page.name)
  local number, index = string.match(page.name, '^(%d+)%.(%d+)$')
  if number then call('ZREM', M.later_pages(number), index) end
  for _, holder in ipairs(page.holders) do call('SREM', M.holds(holder), page.name) end
  if Items.lease_timeout then call('ZREM', times(page.group), page.name) end
  M.count_leased(page.group, page.team, -M.size_of(page.range or page.ids))
end

-- Deletes a page. Returns those of its items that have not been freed, committed or dropped while it was leased.
local function end_page(page)
  M.delete_page(page)
  Marks.spend_on(#page.ids + 1)
  local ids = page.ids
  if Teams.is_named(page.team) then
    ids = {}
    for i, step in ipairs(in_pieces('ZMSCORE', M.uncommitted(page.team), page.ids)) do
      if step then ids[#ids + 1] = page.ids[i] end
    end
  end
  return Marks.still_open(page.group, ids)
end

-- Lets a page's items wait again. If `failed` is set, this delivery counts as one of their attempts. It is 'cut_short'
-- if the reader has ended or was interrupted, which may have nothing to do with the items.
function M.give_back(page, failed)
  local ids = end_page(page)
  if Teams.is_named(page.team) then in_pieces('ZREM', M.uncommitted(page.team), page.ids) end
  Items.offer(page.group, ids, failed)
  Waiters.note_arrival(page.group)
end

function M.acknowledge(page, holder)
  if page.range and Items.is_done_with(page.group, page.range) then
    Items.consume(page.range)
    Waiters.note_change()
    Marks.spend_on(1 + M.size_of(page.range) / 4)
    return M.delete_page(page)
  end
  local others = {}
  with_ids(page)
  for _, each in ipairs(page.holders) do
    if each ~= holder then others[#others + 1] = each end
  end
  if #others > 0 then
    call('SREM', M.holds(holder), page.name)
    spend(#page.ids / 4)
    return M.save_page(page.name, page.group, page.team, others, page.ids)
  end
  local ids = end_page(page)
  if Items.finishing then ids = Items.finishing(page, ids) end
  if Teams.is_named(page.team) then return Marks.mark(page.group, ids, Marks.KEPT) end
  Items.close(page.group, ids, true)
  Marks.mark(page.group, ids, 'consumed')
end

-- Ends `job.pages`, one at a time, as `job.action` says. end_lease.lua lists the actions.
function M.end_pages_step(job)
  job.ended = (job.ended or 0) + 1
  local page = job.pages[job.ended] and M.brief_page_of(job.pages[job.ended])
  if page and (job.action == 'ack' or job.action == 'trim') then
    if job.action == 'trim' then Items.trim(page) end
    M.acknowledge(page, job.holder)
  elseif page then
    -- A named reader is to resume exactly, so being cut short costs its items nothing, as with its death.
    local is_cut_short = job.action == 'abandon' and not Teams.is_named(page.team)
    M.give_back(with_ids(page), is_cut_short and 'cut_short' or job.action == 'release')
  end
  return job.ended >= #job.pages
end

function M.end_overdue_step(job)
  if job.lease then
    if M.end_pages_step(job.lease) then job.lease = nil end
    return
  end
  local name = overdue_page(job.group)
  if not name then return true end
  job.lease = {pages = M.page_names(M.number_of(name)), action = 'release'}
  count('lease_timeouts', 1)
end

function M.end_overdue(group)
  if at_end.has_jobs or not overdue_page(group) then return end
  Jobs.start_job('end_overdue', M.end_overdue_step, {group = group})
end

-- First rejects the items of its input, each of which is followed by its outcome.
function M.end_lease_step(job)
  while job.at < job.size do
    if work_left <= 0 then return end
    local reject = Jobs.next_input(job, 2)
    spend(4)
    if #Marks.still_open(job.group, {reject[1]}) == 1 and not Items.reject(job.group, reject[1], reject[2]) then
      job.refused = reject[1]
    end
  end
  if job.action == 'keep' or (work_left > 0 and M.end_pages_step(job)) then return {'ok', job.refused} end
end

function M.void_leases_step(job)
  local name = call('SRANDMEMBER', M.holds(job.holder))
  if not name then return true end
  local page = M.page_of(name)
  local is_unseen = job.unseen and tonumber(M.number_of(name)) >= job.unseen
  if page then M.give_back(page, job.failed and not is_unseen and 'cut_short') end
  call('SREM', M.holds(job.holder), name)
end

-- Gives back all of a holder's leases. Those from the number `unseen` on never reached the holder's caller, so they do
-- not count as failed attempts.
function M.void_leases(holder, failed, unseen)
  if call('EXISTS', M.holds(holder)) == 0 then return end
  Jobs.start_job('void_leases', M.void_leases_step, {holder = holder, failed = failed, unseen = unseen})
end

-- Gives back a team's leases, and then the items that it had acknowledged but not committed. No known checkpoint covers
-- those, so they must be trained on again.
function M.void_team_step(job)
  if job.place < job.places then
    if M.void_leases_step({holder = job.team .. '/' .. job.place}) then job.place = job.place + 1 end
    return
  end
  local group, listed = Teams.group_of(job.team), {}
  local scored = call('ZPOPMIN', M.uncommitted(job.team), Items.page())
  for i = 1, #scored, 2 do listed[#listed + 1] = scored[i] end
  if #listed == 0 then return call('SREM', OBJECT .. 'named_teams', job.team) end
  local ids = Marks.still_open(group, listed)
  Marks.spend_on(#listed)
  Marks.mark(group, ids, nil)
  Items.offer(group, ids, false)
  Waiters.note_arrival(group)
end

function M.void_team(team, places)
  Jobs.start_job('void_team', M.void_team_step, {team = team, place = 0, places = places})
end

-- Gives back the shares of ranks that never joined. Nobody can join a team once one of its ranks has failed, so those
-- shares would otherwise stay leased for ever.
function M.void_unclaimed_step(job)
  spend(1)
  if call('HEXISTS', Teams.team_key(job.team), 'holder ' .. job.place) == 1
    or M.void_leases_step({holder = job.team .. '/' .. job.place}) then job.place = job.place + 1 end
  return job.place >= job.places
end

function M.void_unclaimed(team)
  local places = tonumber(call('HGET', Teams.team_key(team), 'size'))
  Jobs.start_job('void_unclaimed', M.void_unclaimed_step, {team = team, place = 0, places = places})
end

function M.forget_leases_step(job)
  local pages, is_last = M.next_pages(job)
  for _, page in ipairs(pages) do
    if not job.group or page.group == job.group then M.delete_page(page) end
  end
  return is_last
end

-- Forgets the leases of one group, or of all, without giving their items back.
function M.forget_leases(group)
  for _, team in ipairs(call('SMEMBERS', OBJECT .. 'named_teams')) do
    if not group or Teams.group_of(team) == group then call('UNLINK', M.uncommitted(team)) end
  end
  Jobs.start_job('forget_leases', M.forget_leases_step, {group = group})
end

-- No checkpoint is to cover these items, which the group must do again or has been relieved of.
function M.forget_uncommitted(group, ids)
  for _, team in ipairs(call('SMEMBERS', OBJECT .. 'named_teams')) do
    if Teams.group_of(team) == group then in_pieces('ZREM', M.uncommitted(team), ids) end
  end
end

-- Frees the items of its input for a named team, wherever they are now.
function M.commit_step(job)
  local group, listed, is_last = Teams.group_of(job.team), Jobs.next_input(job, Items.page())
  Marks.spend_on(#listed)
  in_pieces('ZREM', M.uncommitted(job.team), listed)
  local ids = Marks.has_group(group) and Marks.still_open(group, listed) or {}
  if #ids > 0 then
    Items.close(group, ids, false)
    Marks.mark(group, ids, 'consumed')
    remember('committed ' .. job.team, recall('committed ' .. job.team) + #ids)
  end
  return is_last and {'ok'}
end

-- The part of clearing that all objects with leases share. The caller deletes the object's own keys.
function M.clear_all()
  M.forget_leases()
  Waiters.note_change()
  count('dropped_discarded', counter('items'))
  for _, name in ipairs({'items', 'bytes', 'kept_bytes', 'dead_letter_bytes'}) do count(name, -counter(name)) end
  call('UNLINK', Marks.MARKS, Marks.RETAINED)
  Ledger.free_all()
  Writers.start_over()
  wake('data')
end

function M.reader_left(id, seat)
  M.void_leases(id, true)
  Teams.leave_teams(id, seat)
end

-- A silent reader is only busy and has not failed, so its items lose no attempt. The leases of a team stay, since the
-- other ranks have gone on with their shares of the same steps.
function M.reader_fell_silent(id) M.void_leases(id, false) end
