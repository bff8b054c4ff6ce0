-- A table of format 1 or 2. Each of its rows is stored by itself, and becomes a span of one row. A cell is
-- {size, source, length, unfinished, start, the first source of its column if it has replaced another}.

local Cells = require('table.cells')
local Items = require('table.items')
local Jobs = require('run.jobs')
local Marks = require('delivery.marks')
local Rows = require('table.rows')
local M = ...

local function is_current(entry) return entry.rows or entry.map end

-- A row or a group, as it is stored now.
function M.upgraded(entry)
  if is_current(entry) then return entry end
  if entry.living then entry.map = string.rep('[', limit('group_size')) else entry.rows = 1 end
  for column, cell in pairs(entry.cells) do
    local size, source, length, unfinished, start, since = unpack(cell)
    entry.cells[column] = {tonumber(size), table.concat({size, source, start, length}, ':') .. ' ', unfinished,
      since or source}
  end
  return entry
end

-- `state.cells` leaves out the cells whose sources are below `state.counted_from`.
local function upgrade_rows(job)
  local flat, is_last = Jobs.next_of_scan(job, 'HSCAN', Rows.ROWS, Items.page())
  for i = 1, #flat, 2 do
    local entry = cjson.decode(flat[i + 1])
    if not is_current(entry) then
      for _, cell in pairs(entry.cells) do
        if tonumber(cell[2]) < tonumber(state.counted_from or math.huge) then Cells.added = Cells.added + 1 end
      end
      call('HSET', Rows.ROWS, flat[i], cjson.encode(M.upgraded(entry)))
    end
  end
  Marks.spend_on(#flat / 2)
  return is_last
end

-- A write that is under way has "row kind size length" for each cell of an entry.
local function upgrade_entry(input, at)
  local listed, runs, start = call('LINDEX', input, at), {}, 0
  local is_bundle = string.find(listed, '^%d+ %a+ %d+ %S+ ')
  spend(1 + #listed / 64)
  if string.find(listed, ';') then return end
  for row, kind, size, length, tokens in string.gmatch(listed, '(%d+) (%a+) (%d+) (%d+)(%S*)') do
    runs[#runs + 1] = string.format('%s 1 %s %s:@:%s:%s%s ;', row, kind, size, is_bundle and int(start) or '-',
      length, tokens)
    start = start + length
  end
  call('LSET', input, at, table.concat(runs))
end

-- The input of the stored write. There is at most one, since no call begins while a job is stored.
local function stored_input()
  for _, text in ipairs(call('LRANGE', Jobs.JOBS, 0, PAGE)) do
    local job = cjson.decode(text)
    if job.name == 'write' then return job.input end
  end
end

function M.upgrade_step(job)
  if not setting('stages') then return true end -- it is being deleted
  remember('has_long_leases', 1)
  if not job.entry_at then
    if upgrade_rows(job) then job.entry_at = 4 end
    return
  end
  local input = stored_input()
  while input and job.entry_at < call('LLEN', input) do
    if work_left <= 0 then return end
    upgrade_entry(input, job.entry_at)
    job.entry_at = job.entry_at + 6
  end
  for _, stage in ipairs(limit('group_size') == 1 and Items.groups() or {}) do
    call('UNLINK', Rows.whole_groups(stage))
  end
  remember('counted_from', nil)
  return true
end
