-- Stores all its cells or none, and acknowledges the lease that they complete. Limits hold back only
-- the first write of a group. Cells of freed rows are passed over, and counted. Each entry's extras
-- are its column, its cells, each as "row kind size length" (a kind is whole, partial or shared),
-- and for the first entry "version lease holder".
-- <ok | blocked | room | audience | finished | too_large | lost | gone> <taken> <size, or row>

local version, number, holder = string.match(ARGV[REST + 5], '^(%S+) (%S+) (%S+)$')
local lease = number ~= '-' and call('SISMEMBER', holds(holder), number) == 1 and lease_of(number)
if number ~= '-' and not lease then return {'lost', 0} end
if audience_changed(audience) then return {'audience', 0} end

local size, fresh, new_rows, new_bytes, is_open = limit('group_size'), {}, 0, 0, {}
local any_resting, any_open = call('EXISTS', RESTING) == 1, false
local CELL = '(%d+) (%a+) (%d+) (%d+)'
for i = REST, #ARGV, 6 do
  for id, _, bytes in string.gmatch(ARGV[i + 4], CELL) do
    local group = group_of(id)
    if is_open[id] == nil then
      if entry(group) then
        is_open[id] = entry(id) and not (any_resting and call('SISMEMBER', RESTING, id) == 1)
      else
        is_open[id] = not freed_until(tonumber(id))
        if is_open[id] and not fresh[group] then fresh[group], new_rows = true, new_rows + size end
      end
    end
    any_open = any_open or is_open[id]
    if fresh[group] then new_bytes = new_bytes + tonumber(bytes) end
  end
end
if not any_open and not lease then return {'gone', 0, string.match(ARGV[REST + 4], '%d+')} end
if new_rows > 0 then
  if state.finished then return {'finished', 0} end
  if new_rows > (limit('max_rows') or new_rows) or new_bytes > limit('max_bytes') then
    return {'too_large', 0, int(new_bytes)}
  end
  local rows, bytes = room('max_rows')
  if new_rows > rows or new_bytes > bytes then
    press()
    return {block(token, int(new_bytes)), 0}
  end
end
if ARGV[REST + 1] == ASKING then return {'room', 0} end

local touched, records = {}, {}
for group in pairs(fresh) do
  loaded[group], changed[group] = {cells = {}, living = size, absent = {}, waiting = {}, age = 0}, true
  for _, id in ipairs(rows_of(group)) do
    loaded[id], changed[id], touched[id] = {cells = {}, stages = {}, tries = {}, age = 0}, true, true
  end
end
if new_rows > 0 then
  for _, stage in ipairs(stock.groups()) do add_rows(stage, UNREADY, new_rows) end
  count('produced', new_rows)
  count('items', new_rows)
  remember('has_rows', 1)
  remember('pressure', nil)
  call('ZREM', BLOCKED, token)
end

local function author(id)
  local stage = lease and lease.group or call('HGET', PREFIX .. 'seat:' .. ME, 'group')
  return stage and entry(id).stages[stage] == LEASED and stage or '@'
end

local function store(id, column, kind, cell)
  local owner = kind == 'shared' and group_of(id) or id
  local cells = entry(owner).cells
  count('bytes', cell[1] - (cells[column] and release(cells[column]) or 0))
  cells[column], changed[owner] = cell, true
  for _, each in ipairs(kind == 'shared' and stock.present(rows_of(owner)) or {id}) do
    local row = version ~= '-' and entry(each)
    if row and (not row.version or tonumber(version) < tonumber(row.version)) then
      row.version, changed[each] = version, true
    end
    touched[each] = true
  end
end

local sources, last_source = {}, recall('source')
for i = REST, #ARGV, 6 do
  last_source = last_source + 1
  local source, payload, start, kept = int(last_source), adopt(ARGV[i + 1]), 0, 0
  local is_bundle = not string.match(ARGV[i + 4], '^' .. CELL .. '$')
  for id, kind, bytes, length in string.gmatch(ARGV[i + 4], CELL) do
    if is_open[id] then
      store(id, ARGV[i + 3], kind, {bytes, source, length, kind == 'partial' and author(id) or '', is_bundle and int(start) or '-'})
      kept = kept + 1
    else
      count('late_cells', 1)
    end
    start = start + length
  end
  if kept == 0 then
    free(payload)
  else
    records[#records + 1], records[#records + 2] = source, ARGV[i + 2]
    sources[#sources + 1], sources[#sources + 2] = source, int(kept) .. ' ' .. payload
  end
end
remember('source', last_source)
in_pieces('HSET', RECORDS, records)
in_pieces('HSET', SOURCES, sources)
local highest = -1
for id, open in pairs(is_open) do highest = math.max(highest, open and tonumber(id) or -1) end
spend(highest)
for id in pairs(touched) do
  for _, stage in ipairs(stock.groups()) do reconsider(id, stage) end
end
if lease then acknowledge(lease, holder) end
note_writer()
if state.reading then
  remember('reading', nil)
  wake('cells')
end
return {'ok', (#ARGV - REST + 1) / 6}
