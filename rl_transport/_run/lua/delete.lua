-- Deletes the caller's object, with its payloads and all its seats.

local Deleting = require('run.deleting')
local Jobs = require('run.jobs')

return Jobs.reply_with_job('delete', Deleting.delete_step, {})
