-- Ends a read, and removes the items after REST, each with its outcome. A repeat changes nothing.

for i = REST, #ARGV, 2 do
  local item = item_at(ARGV[i])
  if item then remove(item, ARGV[i + 1]) end
end
unpin(ME .. ' ' .. read, failed == 1)
return {'ok'}
