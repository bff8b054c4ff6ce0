-- Leases between `least` and `most` items of a group to the caller, or as many to each rank of its team. Each rank has
-- `copies` places, which all get the same items. With `give_up`, a step that would have to wait times out instead.
-- `number` is the lease, or "-" if there are no items. `is_borrowed` says that the lease is the first rank's and only
-- serves the caller as padding, and `widest` is the size of the largest share. "again" asks for another try at once,
-- and so does "spent", which first tells one reader of items that have run out of attempts.

local Choose = require('kind.choose')
local Items = require('kind.items')
local Jobs = require('run.jobs')
local Taking = require('delivery.taking')
local Teams = require('delivery.teams')

local job = {group = args.group, most = args.most, least = args.least, copies = args.copies, ranks = 1,
  opened = args.opened, give_up = args.give_up == 1, options = rest()}
local spent = Items.tell_of_spent and Items.tell_of_spent(args.group)
if spent then return {'spent', spent} end
local decision
if args.ticket ~= '' then
  job.team, decision = Teams.enter_team(args.ticket)
  if not job.team then return Taking.reply_to_take(job, decision) end
  job.ranks, decision = job.team.size / args.copies, Teams.decision_of(job.team)
  if decision then return Taking.reply_to_take(job, decision) end
  decision = Teams.absence(job.team)
end
decision = decision or Choose.admit(job)
if not decision then return Jobs.reply_with_job('take', Taking.take_step, job) end
if job.team then Teams.decide(job.team, decision) end
return Taking.reply_to_take(job, decision)
