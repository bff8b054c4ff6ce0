-- Which rows a stage gets, and how they are shared out. A unit is a whole group or a single row.
-- After REST, as JSON: columns, min_version, whole, pad and balance.

local function first_units(stage, whole, most)
  local units = {}
  save_waiting()
  for _, padded in ipairs(call('ZRANGE', (whole and whole_groups or waiting_rows)(stage), 0, most - 1)) do
    local unit = {}
    for _, id in ipairs(whole and rows_of('g' .. padded) or {int(tonumber(padded))}) do
      if entry(id) and entry(id).stages[stage] == WAITING then unit[#unit + 1] = id end
    end
    units[#units + 1] = unit
  end
  return units
end

-- Returns whether there were any.
local function drop_stale(units, min_version)
  local found = false
  for _, unit in ipairs(units) do
    for _, id in ipairs(unit) do
      if entry(id) and tonumber(entry(id).version or min_version) < min_version then
        drop_group(group_of(id), 'dropped_stale')
        found = true
      end
    end
  end
  return found
end

-- Heaviest first, each to the lightest share that is not full. Without weights, in turn.
local function share_out(units, ranks, balance)
  local shares, loads, sizes = {}, {}, {}
  for rank = 1, ranks do shares[rank], loads[rank], sizes[rank] = {}, 0, 0 end
  for position, unit in ipairs(units) do
    unit.weight, unit.position = 1, position
    for _, id in ipairs(unit) do
      for _, column in ipairs(balance) do unit.weight = unit.weight + (cell_of(id, column) or {0, 0, 0})[3] end
    end
  end
  table.sort(units, function(a, b) return a.weight > b.weight or (a.weight == b.weight and a.position < b.position) end)
  for _, unit in ipairs(units) do
    local lightest
    for rank = 1, ranks do
      if sizes[rank] < #units / ranks and (not lightest or loads[rank] < loads[lightest]) then lightest = rank end
    end
    loads[lightest], sizes[lightest], unit.rank = loads[lightest] + unit.weight, sizes[lightest] + 1, lightest
  end
  table.sort(units, function(a, b) return a.position < b.position end)
  for _, unit in ipairs(units) do
    for _, id in ipairs(unit) do table.insert(shares[unit.rank], id) end
  end
  return shares
end

-- Why the stage cannot be read with these columns, if it cannot.
local function adopt_columns(stage, columns)
  stock.groups()
  if not declared[stage] then return 'no_stage' end
  if not columns then return not needs(stage) and 'no_columns' end
  if declared[stage] ~= '*' then
    local known = ' ' .. table.concat(declared[stage], ' ') .. ' '
    for _, column in ipairs(columns) do
      if not string.find(known, ' ' .. column .. ' ', 1, true) then return 'not_needed ' .. column end
    end
  elseif state['needs ' .. stage] ~= table.concat(columns, ' ') then
    remember('needs ' .. stage, table.concat(columns, ' '))
    needed[stage] = columns
    for _, id in ipairs(call('HKEYS', ROWS)) do
      if tonumber(id) and entry(id) then reconsider(id, stage) end
    end
  end
end

function stock.choose(stage, wish)
  local options = cjson.decode(ARGV[REST])
  local size = options.whole and limit('group_size') or 1
  if wish.most % size ~= 0 then return nil, 'not_whole ' .. size end
  if #stock.groups() == 0 and counter('produced') == 0 then return nil end -- yet to be declared
  local refused = adopt_columns(stage, options.columns)
  if refused then return nil, refused end
  call('HSETNX', WRITERS, ME, 0) -- whoever takes rows may be about to write to them
  call('HSET', PREFIX .. 'seat:' .. ME, 'group', stage)

  local least = (wish.closing and 1 or math.ceil(wish.least / size)) * wish.ranks
  if wish.closing and options.pad then least = 1 end
  if state.has_partials then wish.fewest = least end -- a group may be down to one row
  if stock.ready(stage) < least and not options.min_version then return nil end
  local units = first_units(stage, size > 1, wish.most / size * wish.ranks)
  if options.min_version and drop_stale(units, tonumber(options.min_version)) then return nil, 'again' end
  if #units < least then return nil end
  while not options.pad and #units % wish.ranks > 0 do units[#units] = nil end
  for _, unit in ipairs(units) do
    for _, id in ipairs(unit) do set_status(id, stage, LEASED) end
  end
  return share_out(units, wish.ranks, wish.ranks > 1 and options.balance or {})
end

function stock.deliver(stage, ids)
  return cells_for(ids, cjson.decode(ARGV[REST]).columns or needs(stage) or {}, stage)
end
