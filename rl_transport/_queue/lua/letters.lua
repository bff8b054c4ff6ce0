-- Lists a group's dead letters, or with `action` requeue or discard does that to the ids after REST
-- (to all, with `all`). A listing holds at most `most`, oldest first.
-- <how many were listed or changed>, and for a listing each id and record

local chosen, words = {}, {0}
for _, id in ipairs(rest()) do chosen[id] = true end
for _, letter in ipairs(call('ZRANGE', DEAD_LETTERS, 0, -1)) do
  local id, its_group = string.match(letter, '^(%d+) (.*)$')
  if its_group == group and (all == 1 or chosen[id]) and words[1] < most then
    words[1] = words[1] + 1
    if action == 'list' then
      words[#words + 1], words[#words + 2] = id, record_of(id)
    else
      call('ZREM', DEAD_LETTERS, letter)
      mark(group, {id}, action == 'discard' and 'dropped_discarded' or nil)
      if action == 'requeue' then wait_again(group, id, 1) end
    end
  end
end
return words
