-- Looks whether enough episodes are there, and else records that they are wanted and awaited.
-- Deletes nothing, so a repeat reads the same. The numbers are those from `first` to `last`, or else
-- those in rest(). The first `size` are asked for, and the others only requested. With `max_steps`,
-- the first numbers that reach the cap are enough.
--
-- A long fetch comes as several pages. Each but the last is answered with "more", and the next one
-- gets its `progress`. Picks come only with a fetch of one page, and not if the caller only `looks`.
-- In the reply, `positions` are those of this page's numbers that were found, and `cut` is how many
-- numbers lie within the cap. Each is left out if the answer is "all".

local Budget = require('delivery.budget')
local Current = require('episodes.current')
local Demand = require('episodes.demand')
local Ending = require('delivery.ending')
local Index = require('episodes.index')
local Launches = require('run.launches')
local Parts = require('episodes.parts')
local Payloads = require('payload.payloads')
local Ranges = require('delivery.ranges')
local Presence = require('run.presence')
local Workers = require('episodes.workers')

if args.round ~= Current.round then return {'restarted', Current.round} end
if args.agents == '' and #Current.needed > 1 then return {'agents', Current.needed} end
if args.agents ~= '' then Current.needed = split(args.agents) end

local so_far = args.progress ~= '' and cjson.decode(args.progress)
  or {seen = 0, found = 0, missing = 0, never_coming = 0, steps = '0'}
local numbers, ahead = args.first and Index.numbers(args.first, args.last, 1) or rest(), {}
for i = args.size + 1, #numbers do ahead[i - args.size], numbers[i] = numbers[i], nil end
local listed = Index.listed(numbers)
local found, sets, positions, missing, steps = {}, {}, {}, {}, tonumber(so_far.steps)
local before, set

for i = 1, #numbers do
  local number, position = numbers[i], so_far.seen + i
  if listed[i] ~= before then before, set = listed[i], listed[i] and Parts.whole(Parts.parts_of(listed[i])) end
  local is_in_prefix = args.max_steps and so_far.missing + #missing == 0
  if so_far.freed then -- an earlier fetch with the same cap must have discarded all the tail
    if not Ranges.freed_until(tonumber(number)) then return {'gone', so_far.freed} end
  elseif not set and Ranges.freed_until(tonumber(number)) then
    if not args.max_steps or position == 1 then return {'gone', number} end
    so_far.freed, so_far.cut = number, position - 1
  elseif not set then
    missing[#missing + 1] = number
  else
    if is_in_prefix then
      for _, part in ipairs(set) do
        if not Parts.steps_of(number, part) then return {'no_steps', number} end
        steps = steps + Parts.steps_of(number, part)
      end
      if steps > args.max_steps and position > 1 then
        so_far.cut, args.is_last = position - 1, 1
        break
      end
    end
    local at = #found + 1
    found[at], sets[at], positions[at] = number, set, i - 1
    if is_in_prefix and steps >= args.max_steps then so_far.cut, args.is_last = position, 1 break end
  end
end
so_far.found = so_far.found + #positions
positions = #positions < args.size and positions or false

local scores = Demand.want(missing)
if #ahead > 0 then Demand.want(Demand.lacking(ahead)) end
if args.max_steps and #missing > 0 then -- only the first is waited for
  missing, scores = {so_far.missing == 0 and missing[1] or nil}, {so_far.missing == 0 and scores[1] or nil}
end
so_far.missing = so_far.missing + #missing
local lacking = args.max_steps and so_far.missing or args.at_least - so_far.found

local function await(is_given_up)
  local awaited = {}
  for i, number in ipairs(missing) do
    awaited[2 * i - 1], awaited[2 * i] = int(is_given_up and Demand.GIVEN_UP or Demand.owner_of(number)), number
  end
  in_pieces('ZADD', Demand.AWAITED, awaited)
  if is_given_up or #missing == 0 or call('EXISTS', Budget.BLOCKED) == 0 then return end
  for _, score in ipairs(scores) do -- whoever owes one of these may now store past the budget
    if score > Demand.UNDEALT then Current.announce(score) end
    if score <= Demand.claimed_by(0) then Current.announce(Demand.claimed_by(score)) end
  end
end

if lacking <= 0 and args.is_last == 1 then
  await(true)
  local has_picks = args.looks == 0 and args.progress == ''
    and #found * #Current.needed <= Payloads.records_in_a_page()
  return {'ok', Current.round, positions, has_picks and Parts.picks_by_agent(found, sets), so_far.cut or false}
end
if args.is_last == 1 and Ending.is_finished(args.opened) then return {'finished'} end

-- Whether enough of the missing numbers can still come.
local function has_helper()
  for _, helper in ipairs(call('SRANDMEMBER', Demand.HELPERS, 100)) do
    if not Demand.is_vacant(tonumber(string.match(helper, '^%d+'))) then return true end
  end
end
local helped
for i, number in ipairs(missing) do
  if scores[i] == Demand.FAILED_TWICE then
    so_far.never_coming, so_far.failed_twice = so_far.never_coming + 1, so_far.failed_twice or number
  elseif scores[i] == Demand.ANYONE and Current.num_workers and Demand.is_vacant(Demand.owner_of(number)) then
    if helped == nil then helped = has_helper() or false end
    if not helped then so_far.never_coming = so_far.never_coming + 1 end
  end
end
if args.is_last == 0 then
  await(lacking <= 0)
  so_far.seen, so_far.steps = so_far.seen + args.size, int(steps)
  so_far.produced = so_far.produced or int(counter('produced'))
  return {'more', Current.round, positions, cjson.encode(so_far)}
end

if Launches.latest.losses then
  if Workers.vacate_lost_workers() then wake('data') end
  if Launches.has_lost_a_role() and not has_helper() then return {'workers_failed'} end
end
if so_far.missing - so_far.never_coming < lacking then
  local failed_twice = so_far.failed_twice
  if failed_twice then -- reported once; the next fetch tries it afresh
    local _, _, notes = Demand.failures_of(failed_twice)
    Demand.unwant({failed_twice})
    return {'failed_twice', failed_twice, notes}
  end
  local since = int(Launches.failures_count_from(args.opened))
  local failed_at = call('ZREVRANGEBYSCORE', Demand.VACANT, '+inf', since, 'WITHSCORES', 'LIMIT', 0, 1)[2]
  if failed_at and now() - tonumber(failed_at) >= Presence.replacement_timeout() then return {'workers_failed'} end
  local closed_at = tonumber(state.closed_at or 0)
  if closed_at >= args.opened and now() - closed_at >= args.grace and not failed_at
    and call('ZCARD', Demand.VACANT) >= math.max(Current.num_workers, call('SCARD', Workers.WORKERS)) then
    return {'closed'}
  end
end

await(false)
-- What has been stored since the first page may be among the numbers that it found missing.
if so_far.produced then lacking = lacking - (counter('produced') - tonumber(so_far.produced)) end
if lacking > 0 then remember('short', math.min(lacking, tonumber(state.short or lacking))) else wake('data') end
return {'waiting', Current.round}
