-- Drawing keys in proportion to their weights, in constant time. Weights within a factor of two
-- share a bucket, which is a dense array. A draw picks a bucket by its sum, and then tries its
-- addresses at random, accepting each with a chance of at least a half.

local Cache = require('replay.cache')
local M = ...

M.BUCKETS = OBJECT .. 'buckets' -- exponent -> "size sum"
M.ADDRESSES = OBJECT .. 'slots' -- "exponent:position" -> "key weight"; the stored format fixes this name
local WEIGHTLESS = -2000 -- drawn from, evenly, only when there is nothing else

function M.exact(number) return string.format('%.17g', number) end

local addresses = Cache.cached(M.ADDRESSES)
local buckets, heaviest_first
local function load_buckets()
  if buckets then return end
  buckets = {}
  for exponent, text in pairs(hash(M.BUCKETS)) do
    local size, sum = string.match(text, '^(%d+) (%S+)$')
    buckets[tonumber(exponent)] = {size = tonumber(size), sum = tonumber(sum), prefix = exponent .. ':'}
  end
end

local function exponent_of(weight)
  local fraction, exponent = math.frexp(weight)
  return weight == 0 and WEIGHTLESS or exponent - (fraction == 0.5 and 1 or 0)
end

local function bucket_for(weight)
  local exponent = exponent_of(weight)
  load_buckets()
  buckets[exponent] = buckets[exponent] or {size = 0, sum = 0, prefix = int(exponent) .. ':'}
  buckets[exponent].changed, heaviest_first = true, nil
  return buckets[exponent]
end

-- Returns the key's address.
function M.put_in(key, weight)
  local bucket = bucket_for(weight)
  local address = bucket.prefix .. int(bucket.size)
  bucket.size, bucket.sum = bucket.size + 1, bucket.sum + weight
  addresses.set(address, key .. ' ' .. M.exact(weight))
  return address
end

-- Returns the key that has been moved into the address, if one has.
function M.take_out(address, weight)
  local bucket = bucket_for(weight)
  bucket.size = bucket.size - 1
  bucket.sum = bucket.size > 0 and bucket.sum - weight or 0
  local last = bucket.prefix .. int(bucket.size)
  local moved = last ~= address and addresses.get(last)
  addresses.set(last, false)
  if not moved then return end
  addresses.set(address, moved)
  return string.match(moved, '^%d+')
end

-- Returns false, and does nothing, if the new weight belongs in another bucket.
function M.reweigh(address, key, before, weight)
  if exponent_of(weight) ~= exponent_of(before) then return false end
  local bucket = bucket_for(weight)
  bucket.sum = bucket.sum - before + weight
  addresses.set(address, key .. ' ' .. M.exact(weight))
  return true
end

-- A key, and the chance that it had.
function M.draw()
  if not heaviest_first then
    load_buckets()
    heaviest_first = {total = 0}
    for exponent, bucket in pairs(buckets) do
      if bucket.size > 0 then heaviest_first[#heaviest_first + 1] = exponent end
    end
    table.sort(heaviest_first, function(a, b) return a > b end)
    if #heaviest_first > 1 and heaviest_first[#heaviest_first] == WEIGHTLESS then table.remove(heaviest_first) end
    for _, exponent in ipairs(heaviest_first) do heaviest_first.total = heaviest_first.total + buckets[exponent].sum end
  end
  local total, exponent = heaviest_first.total, nil
  local point = math.random() * total
  for i = 1, #heaviest_first do
    exponent = heaviest_first[i]
    point = point - buckets[exponent].sum
    if point < 0 then break end
  end
  local bucket = buckets[exponent]
  while true do
    local address = bucket.prefix .. int(math.random(bucket.size) - 1)
    local key, weight = string.match(addresses.get(address), '^(%d+) (%S+)$')
    if exponent == WEIGHTLESS then return key, 1 / bucket.size end
    weight = tonumber(weight)
    if math.ldexp(weight, -exponent) >= math.random() then return key, weight / total end
  end
end

function M.save_buckets()
  addresses.save()
  for exponent, bucket in pairs(buckets or {}) do
    if bucket.changed and bucket.size == 0 then
      call('HDEL', M.BUCKETS, int(exponent))
    elseif bucket.changed then
      call('HSET', M.BUCKETS, int(exponent), int(bucket.size) .. ' ' .. M.exact(bucket.sum))
    end
    bucket.changed = nil
  end
end
