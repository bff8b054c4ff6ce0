-- Samples `size` items or none, after dropping those older than `min_version`. rest() has the keys that the caller
-- already has, which a sampler that goes in order skips for as long as it has other items.
-- `listed` has each item as key:probability:uses. A "paged" sample is read with drawn.lua instead. `cooling` is the
-- microseconds until the next item has cooled down, or 0.

local Jobs = require('run.jobs')
local Sampling = require('replay.sampling')

return Jobs.reply_with_job('sample', Sampling.sample_step, {count = args.size, min_version = args.min_version,
  seed = args.seed, read = ME .. ' ' .. args.read, opened = args.opened, drawn = 0, page = 0})
