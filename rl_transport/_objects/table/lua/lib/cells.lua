-- The cells that a span of rows has in one column, and the records that hold their values.
--
-- They are stored as {bytes, words, unfinished, since}. A group's shared cell is stored likewise, with one word.
--   words        "size:source:start:length " for each row. The source is the record that holds the value, and sources
--                are numbered in the order of writing. `start` is "-" if the value is all of that record. In a bundle
--                it is where the cell begins in the array, or "#" and its index in the list. `length` is that of the
--                first axis, followed by ":tokens" if the cell has another number of tokens, or by "?" if they cannot
--                be counted.
--   unfinished   '' for whole cells. For partial ones it is the stage that is to continue them, or '@' if their writer
--                had not leased the rows.
--   since        a source of the write that first gave the rows this column

local Payloads = require('payload.payloads')
local M = ...

M.RECORDS = OBJECT .. 'records' -- source -> record
M.SOURCES = OBJECT .. 'sources' -- source -> "cells payload"
M.BYTES, M.WORDS, M.UNFINISHED, M.SINCE = 1, 2, 3, 4

-- The bytes of so many cells from a position in `words` on, and the position after them.
function M.measure(words, at, cells)
  local bytes = 0
  for _ = 1, cells do
    local size, after = string.match(words, '^(%d+)%S* ()', at)
    bytes, at = bytes + size, after
  end
  return bytes, at
end

function M.sources_in(words) return string.gmatch(words, ':(%d+)%S*') end

-- Keeps the first `rows` of the cells, and returns the others.
function M.cut(cells, rows)
  local words = cells[M.WORDS]
  local bytes, at = M.measure(words, 1, rows)
  local others = {cells[M.BYTES] - bytes, string.sub(words, at), cells[M.UNFINISHED], cells[M.SINCE]}
  cells[M.BYTES], cells[M.WORDS] = bytes, string.sub(words, 1, at - 1)
  return others
end

M.added = 0 -- how many more cells there are than `state.cells` says
function M.stored() return recall('cells') + M.added end

local released -- source -> how many of its cells have gone in this script

-- With -1 as `times`, it keeps the cells' records until they have been released once more.
function M.release(words, times)
  released, times = released or {}, times or 1
  for source in M.sources_in(words) do released[source], M.added = (released[source] or 0) + times, M.added - times end
end

-- Frees what a span or a group has in a column.
function M.erase(owner, column)
  local cells = owner.cells[column]
  count('bytes', -cells[M.BYTES])
  M.release(cells[M.WORDS])
  owner.cells[column] = nil
end

local function free_sources()
  local sources, kept, emptied = {}, {}, {}
  for source in pairs(released) do sources[#sources + 1] = source end
  for i, text in ipairs(in_pieces('HMGET', M.SOURCES, sources)) do
    local source, cells, payload = sources[i], string.match(text or '', '^(%d+) (%S+)$')
    if cells and tonumber(cells) > released[source] then
      kept[#kept + 1], kept[#kept + 2] = source, int(cells - released[source]) .. ' ' .. payload
    elseif cells then
      emptied[#emptied + 1] = source
      Payloads.free(payload)
    end
  end
  in_pieces('HSET', M.SOURCES, kept)
  in_pieces('HDEL', M.SOURCES, emptied)
  in_pieces('HDEL', M.RECORDS, emptied)
end

function M.save()
  if M.added ~= 0 then remember('cells', M.stored()) end
  if released then free_sources() end
  M.added, released = 0, nil
end
