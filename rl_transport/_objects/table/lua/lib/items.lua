-- A table as the shared modules see it. marks.lua and budget.lua say what each function must do.

local Leases = require('delivery.leases')
local Rows = require('table.rows')
local Supply = require('table.supply')
local M = ...

function M.groups() return Rows.stages() end

-- Returns a test of whether another stage might write what `stage` is waiting for. One that needs all the columns that
-- `stage` needs cannot, since it is waiting for them too.
function M.suppliers(stage)
  return function(other)
    local theirs = ' ' .. table.concat(Rows.needs(other) or {}, ' ') .. ' '
    for _, column in ipairs(Rows.needs(stage) or {}) do
      if not string.find(theirs, ' ' .. column .. ' ', 1, true) then return true end
    end
    return not Rows.declared[other]
  end
end

-- A row costs more the more cells and stages it has.
function M.page() return math.ceil(PAGE / math.max(1 + recall('longest_row') / 400, #M.groups() / 4)) end
function M.ready(stage) return Rows.rows_in(stage, Rows.WAITING) end
function M.most_ready() return limit('max_rows') or math.huge end
function M.room() return M.most_ready() - counter('items') end
function M.coming(stage) return Rows.needs(stage) and Rows.rows_in(stage, Rows.UNREADY) > 0 end

function M.stranded_by(stage, opened) return Supply.stranded_by(stage, opened) end

function M.may_return(stage) return Supply.may_get_rows_back(stage) end

function M.note_end(stage) Supply.note_remainder(stage) end

function M.has_lease_timeout() return setting('lease_timeout') ~= nil end

function M.lease_timeout(stage)
  if not M.has_lease_timeout() then return end
  return limit('lease_timeout') or tonumber(cjson.decode(setting('lease_timeout'))[stage] or '')
end

-- How many items budget.lua charges for the bookkeeping of some rows and cells. Every stage lists each row and each
-- group, and a cell has a record and a source of its own unless it is in a bundle.
function M.as_items(rows, cells)
  local stages = #M.groups()
  return math.ceil(rows * (1 + stages) / 4 + rows / limit('group_size') * (1 + stages) / 3 + cells / 2)
end
function M.stored() return M.as_items(counter('items'), Rows.cells_stored()) end

function M.present(ids)
  local unread, found = {}, {}
  for _, id in ipairs(ids) do
    if Rows.loaded[id] == nil then unread[#unread + 1] = id end
  end
  for i, text in ipairs(in_pieces('HMGET', Rows.ROWS, unread)) do Rows.entry(unread[i], text) end
  for _, id in ipairs(ids) do
    if Rows.loaded[id] then found[#found + 1] = id end
  end
  return found
end

function M.size(id)
  local bytes = 0
  for _, cell in pairs(Rows.entry(id).cells) do bytes = bytes + cell[Rows.SIZE] end
  return bytes
end

function M.remove(ids)
  local bytes = 0
  for _, id in ipairs(ids) do
    local name = Rows.group_of(id)
    local group = Rows.entry(name)
    for _, stage in ipairs(M.groups()) do Rows.set_status(id, stage, Rows.DONE) end
    bytes = bytes + Rows.delete_entry(id)
    Rows.removed[#Rows.removed + 1] = tonumber(id)
    group.living, Rows.changed[name] = group.living - 1, true
    if group.living == 0 then count('bytes', -Rows.delete_entry(name)) end
  end
  return bytes
end

function M.close(stage, ids)
  for _, id in ipairs(ids) do Rows.set_status(id, stage, Rows.DONE) end
end

function M.offer(stage, ids, failed)
  for _, id in ipairs(ids) do
    if failed then Rows.entry(id).tries[stage] = (Rows.entry(id).tries[stage] or 0) + 1 end
    Rows.set_status(id, stage, Rows.WAITING)
  end
end

function M.reject(_, id, outcome)
  Rows.drop_group(Rows.group_of(id), outcome)
  return true
end

-- A row in which the stage has left a partial cell is not done. It waits again, and its higher age puts it first.
function M.finishing(page, ids)
  local ended = {}
  for _, id in ipairs(ids) do
    local row, again = Rows.entry(id), false
    for _, cell in pairs(row.cells) do again = again or cell[Rows.UNFINISHED] == page.group end
    if again then
      row.age = row.age + 1
      if not state.has_partials then wake('data') end
      remember('has_partials', 1)
      call('ZREM', Leases.uncommitted(page.team), id)
    else
      ended[#ended + 1] = id
    end
    Rows.set_status(id, page.group, again and Rows.WAITING or Rows.DONE)
  end
  return ended
end
