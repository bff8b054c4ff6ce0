-- A pool of format 1 or 2 has a mailbox, and so has each of its servers. A mailbox is a list of
-- "serial size payload ticket record". Whoever would have read it has ended, so it is only emptied.

local Jobs = require('run.jobs')
local Payloads = require('payload.payloads')
local M = ...

-- Frees one page of the mailbox of `job.owner`. Those formats may also have stored this as a job.
function M.discard_mail_step(job)
  local most = Payloads.records_in_a_page()
  local messages = call('LPOP', OBJECT .. 'mail:' .. job.owner, most) or {}
  for _, message in ipairs(messages) do
    local size, payload = string.match(message, '^%d+ (%d+) (%S+)')
    Payloads.free(payload)
    count('items', -1)
    count('bytes', -tonumber(size))
    count('dropped_discarded', 1)
  end
  spend(#messages * PAGE / most)
  return #messages < most
end

function M.upgrade_step(job)
  job.owners = job.owners or {'pool'}
  if #job.owners > 0 then
    if M.discard_mail_step({owner = job.owners[#job.owners]}) then table.remove(job.owners) end
  elseif job.has_all_owners then
    return true
  else
    job.owners, job.has_all_owners = Jobs.next_of_scan(job, 'SSCAN', OBJECT .. 'seats', PAGE / 4)
  end
end
