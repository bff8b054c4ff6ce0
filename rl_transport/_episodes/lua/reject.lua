-- Drops an episode whose bytes are lost or damaged, and wants it again from any worker. Does
-- nothing unless `record` is still one of its records, so a repeat is harmless.

local set = whole(stored_parts(number)) or {}
for _, part in ipairs(set) do
  local entry = call('XRANGE', stream(part.worker), part.entry, part.entry)[1]
  if (entry and entry[2][2] or '') == record then
    remove_parts(number, part.worker, true, outcome)
    for _, each in ipairs(set) do -- a worker that numbers its own episodes comes back to this one
      local field = each.worker .. ' ' .. each.agent
      if tonumber(call('HGET', CURSORS, field) or 0) > tonumber(number) then
        call('HSET', CURSORS, field, int(tonumber(number)))
      end
    end
    offer(number, ANYONE)
    make_room()
    break
  end
end
return {'ok'}
