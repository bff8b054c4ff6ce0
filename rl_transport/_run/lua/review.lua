-- Lets an object catch up with its jobs and its ended or silent seats. Other scripts refuse to run until it has.

local Gate = require('run.gate')
local Review = require('run.review')

Gate.allow_over_maxmemory()
return {(call('EXISTS', RUN) == 0 or Review.catch_up()) and 'ok' or 'more'}
