-- Frees the cells that the rows after REST have of their own in `columns`.

for _, id in ipairs(stock.present(rest())) do
  if call('SISMEMBER', RESTING, id) == 0 then
    for _, column in ipairs(split(columns)) do
      local cell = entry(id).cells[column]
      if cell then
        count('bytes', -release(cell))
        entry(id).cells[column], changed[id] = nil, true
      end
    end
    for _, stage in ipairs(stock.groups()) do reconsider(id, stage) end
  end
end
return {'ok'}
