-- Items that a group has dropped or given up on.

local Bundles = require('payload.bundles')
local Groups = require('queue.groups')
local Items = require('queue.items')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Stream = require('queue.stream')
local M = ...

M.DROPS = OBJECT .. 'drops' -- the latest, as "id version outcome"
M.DEAD_LETTERS = OBJECT .. 'dead' -- "id group" -> its place in their order

-- Returns the item's id and the group.
function M.parse_letter(letter) return string.match(letter, '^(%d+) (.*)$') end

function M.note_drops(ids, outcome)
  local notes = {}
  for i, id in ipairs(ids) do
    local version = Stream.version_of(id)
    notes[i] = id .. ' ' .. (version and int(version) or '-') .. ' ' .. outcome
  end
  in_pieces('LPUSH', M.DROPS, notes)
  if #notes > 0 then call('LTRIM', M.DROPS, 0, 999) end
end

function M.drop(group, ids, outcome)
  M.note_drops(ids, outcome)
  Items.close(group, ids, false)
  Marks.mark(group, ids, outcome)
end

-- Dead letters do not count against the queue's budget, so they have limits of their own.
-- Each may also keep a bundle of up to 1 MiB alive.
function M.has_too_many_letters(more, bytes)
  local letters = call('ZCARD', M.DEAD_LETTERS)
  local kept_alive = math.min(Bundles.excess_slack(), letters * 1048576)
  return letters + more > 10000 or counter('dead_letter_bytes') + kept_alive + bytes > limit('max_bytes')
end

function M.give_up_letters_step()
  if not M.has_too_many_letters(0, 0) then return true end
  local id, group = M.parse_letter(call('ZPOPMIN', M.DEAD_LETTERS)[1])
  Marks.mark(group, {id}, 'dropped_discarded')
  spend(2)
end

function M.dead_letter(group, ids)
  if #ids == 0 then return end
  local scored = {}
  for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = int(recall('letters') + i), id .. ' ' .. group end
  remember('letters', recall('letters') + #ids)
  in_pieces('ZADD', M.DEAD_LETTERS, scored)
  M.drop(group, ids, Marks.DEAD)
  if M.has_too_many_letters(0, 0) then Jobs.start_job('give_up_letters', M.give_up_letters_step, {}) end
end

-- Requeues, discards or forgets a group's dead letters, as `job.action` says: all of them, or those in the input.
function M.move_letters_step(job)
  local letters, ids, is_last = {}, {}
  if job.all then
    local after = '(' .. (job.after or 0)
    local scored = call('ZRANGEBYSCORE', M.DEAD_LETTERS, after, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE)
    for i = 1, #scored, 2 do letters[#letters + 1] = scored[i] end
    job.after, is_last = scored[#scored], #letters < PAGE
  else
    local named
    named, is_last = Jobs.next_input(job, PAGE)
    for i, id in ipairs(named) do named[i] = id .. ' ' .. job.group end
    for i, score in ipairs(in_pieces('ZMSCORE', M.DEAD_LETTERS, named)) do
      if score then letters[#letters + 1] = named[i] end
    end
    spend(#named / 4)
  end
  local own = {}
  for _, letter in ipairs(letters) do
    local id, group = M.parse_letter(letter)
    if group == job.group then ids[#ids + 1], own[#own + 1] = id, letter end
  end
  in_pieces('ZREM', M.DEAD_LETTERS, own)
  if job.action ~= 'forget' then Marks.mark(job.group, ids, job.action == 'discard' and 'dropped_discarded' or nil) end
  if job.action == 'requeue' and #ids > 0 then Groups.wait_again(job.group, ids) end
  spend(#letters)
  job.moved = job.moved + #ids
  return is_last and {'ok', job.moved}
end
