-- Published weights. A serial orders them; it is a time, so it is not reused after a rollback.

local ORDER = OBJECT .. 'order' -- serial -> serial
local VERSIONS = OBJECT .. 'versions' -- serial -> "label size payload"
local RECORDS = OBJECT .. 'records' -- serial -> record
local PINS = OBJECT .. 'pins' -- "seat read" -> the serial that is being read

local function remove_version(serial, outcome)
  local size, payload = string.match(call('HGET', VERSIONS, serial), '^%S+ (%d+) (%S+)$')
  call('ZREM', ORDER, serial)
  call('HDEL', VERSIONS, serial)
  call('HDEL', RECORDS, serial)
  free(payload)
  count('items', -1)
  count('bytes', -tonumber(size))
  count(outcome, 1)
end

local function prune()
  for _, serial in ipairs(call('ZRANGE', ORDER, 0, -1 - number_setting('keep'))) do
    if call('ZCOUNT', PINS, serial, serial) == 0 then remove_version(serial, 'consumed') end
  end
end

local function last_label() return tonumber(call('HGET', OBJECT .. 'state', 'label') or '') end

function hooks.on_left(seat)
  for _, pin in ipairs(call('ZRANGE', PINS, 0, -1)) do
    if string.match(pin, '^%S+') == seat then call('ZREM', PINS, pin) end
  end
  prune()
  return false
end

hooks.on_configure = prune

function hooks.stats() return {version = last_label()} end
