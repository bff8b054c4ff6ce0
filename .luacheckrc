-- Redis runs Lua 5.1, and gives each script KEYS, ARGV, redis and cjson. The loader adds args and
-- REST, and the other names come from rl_transport/_run/lua/prelude.lua.
std = 'lua51'
max_line_length = 120
read_globals = {
  'KEYS', 'redis', 'cjson', 'REST',
  'RUN', 'PREFIX', 'SCOPE', 'OBJECT', 'MEMBER', 'PAGE', 'call', 'spend', 'work_left', 'int', 'pad',
  'member_of', 'server_time', 'now', 'note_time', 'wake', 'split', 'add_to', 'hash', 'in_pieces', 'rest', 'recall',
  'remember', 'remember_all', 'STATE', 'count', 'counter', 'setting', 'limit', 'choice',
}
globals = {'ARGV', 'args', 'ME', 'at_end', 'state', 'changed_state', 'counts'}

-- Their names are there for the other files.
for _, name in ipairs({'prelude', 'whole', 'common', 'state'}) do
  files['rl_transport/_run/lua/' .. name .. '.lua'] = {unused = false, redefined = false}
end
