-- The usual take: a lone reader that has read this stage before gets all that it asks for, in one page, whatever the
-- rows' versions and sizes. Leases cannot time out, and there is no pacing.

local Choose = require('table.choose')
local Gate = require('run.gate')
local Items = require('table.items')
local Leases = require('delivery.leases')
local Rows = require('table.rows')
local Waiters = require('delivery.waiters')

local stage, job = args.group, cjson.decode(ARGV[REST])
if args.ticket ~= '' or job.columns or Choose.must_inspect(job) or state.is_full or Items.has_lease_timeout()
  or ARGV[REST + 1] or state.generator
  or call('HEXISTS', PREFIX .. 'seat:' .. ME, 'takes ' .. stage) == 0 then return end
job.group = stage
local units = args.most / Choose.unit_size(job)
if units % 1 ~= 0 or args.most > Items.page() or units > Choose.units_ready(job) then return end
Gate.allow_over_maxmemory()
Choose.note_reader(stage)
local ids = {}
for _, unit in ipairs((Choose.waiting_units(job, 0, units, true))) do Choose.lease_unit(stage, unit, ids) end
local number, cells = Leases.grant(stage, nil, {ME}, ids), Choose.deliver(stage, ids)
Rows.save(Waiters.wake_if_enough)
return string.format('ok %s 0 %d %d - - 1', number, #ids, Items.ready(stage)), cells
