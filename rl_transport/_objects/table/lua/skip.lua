-- Marks groups as used, so that add_groups skips them. rest() has ranges of them, each as its first and its last index.

local ByNumber = require('table.by_number')
local Jobs = require('run.jobs')
local Settings = require('run.settings')

if state.numbering == 'allocated' then return {'mixed'} end
if limit('group_size') ~= args.group_size and (Settings.is_named('group_size') or counter('produced') > 0) then
  return {'other_size', limit('group_size')}
end
Settings.store('group_size', int(args.group_size))
remember('numbering', 'indexed')
return Jobs.reply_with_job('skip', ByNumber.skip_step, {})
