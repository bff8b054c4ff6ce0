-- The ledger of payloads that lie outside their records: payload id -> present location.
-- A location is carrier:id:size:holder:area:slot. An inline payload has '-' for both.

local LEDGER = PREFIX .. 'payloads'
local AREAS = PREFIX .. 'areas' -- file name -> how many payloads it holds
local GARBAGE = PREFIX .. 'garbage' -- locations whose chunks a client must delete
local DOOMED = PREFIX .. 'doomed' -- ids that wait to be freed
local CHUNK_BYTES = 1048448

local function parse_location(location)
  return string.match(location, '^(%a+):([^:]+):(%d+):(%x+):(%d+):')
end

local function occupy(location)
  local carrier, id, _, holder, area = parse_location(location)
  call('HSET', LEDGER, id, location)
  if carrier ~= 'redis' then call('HINCRBY', AREAS, holder .. '-' .. area, 1) end
  return id
end

local function vacate(location)
  local carrier, id, size, holder, area = parse_location(location)
  if not carrier then return end
  if carrier ~= 'redis' then
    local file = holder .. '-' .. area
    local emptied = call('HINCRBY', AREAS, file, -1) <= 0
    if emptied then call('HDEL', AREAS, file) end
    if is_alive(holder) then
      call('RPUSH', PREFIX .. 'member:' .. holder .. ':freed', id)
    elseif emptied then
      call('HINCRBY', RUN, 'news', 1)
      litter = 2
    end
  elseif SHARDED then
    call('SADD', GARBAGE, location)
    litter = math.max(litter, 1)
  else
    local stem = 'rlt:' .. string.sub(PREFIX, 6, -3) .. ':chunk:' .. location .. ':'
    for i = 0, math.ceil(tonumber(size) / CHUNK_BYTES) - 1 do call('UNLINK', stem .. int(i)) end
  end
end

local function forget_payload(id)
  local location = call('HGET', LEDGER, id)
  if not location then return end
  call('HDEL', LEDGER, id)
  vacate(location)
end

-- Takes a staged payload into the object's care. Returns its id.
local function adopt(location)
  count(location == '-' and 'via_inline' or 'via_' .. string.match(location, '^%a+'), 1)
  if location == '-' then return '-' end
  local id = occupy(location)
  call('SADD', OBJECT .. 'payloads', id)
  return id
end

local function free(id)
  if id == '-' then return end
  call('SREM', OBJECT .. 'payloads', id)
  forget_payload(id)
end

-- Frees all the object's payloads; the caller does the work afterwards, in pieces.
local function free_all()
  call('SUNIONSTORE', DOOMED, DOOMED, OBJECT .. 'payloads')
  call('UNLINK', OBJECT .. 'payloads')
  litter = math.max(litter, 1)
end

-- A write script gets its entries after REST, each as size, location, record and its own extras.
-- The location ASKING means that the writer has staged nothing yet and asks whether it may.
-- Its reply starts with a status (ok, blocked, room, audience, or one of its own) and how many
-- entries it took. It goes on with write_details.
local ASKING = '?'

local function audience_version() return call('HGET', OBJECT .. 'state', 'audience') or '0' end

-- The writer chose its carrier for readers who are no longer the ones there are.
local function audience_changed(known) return known ~= '' and known ~= audience_version() end

local function write_details()
  return {call('LLEN', PREFIX .. 'member:' .. MEMBER .. ':freed')}
end
