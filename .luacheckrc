-- Redis runs Lua 5.1, and gives each script KEYS, ARGV, redis and cjson. The loader adds args and
-- REST, and the other names come from rl_transport/_run/lua/prelude.lua.
std = 'lua51'
max_line_length = 120
read_globals = {
  'KEYS', 'redis', 'cjson', 'REST',
  'RUN', 'PREFIX', 'SCOPE', 'OBJECT', 'MEMBER', 'PAGE', 'call', 'spend', 'work_left', 'int', 'pad',
  'member_of', 'now', 'note_time', 'wake', 'split', 'add_to', 'hash', 'in_pieces', 'rest', 'recall', 'remember',
  'count', 'counter', 'limit', 'choice',
}
globals = {'ARGV', 'args', 'ME', 'at_end', 'state', 'changed_state', 'counters', 'counts', 'settings_json'}

-- Its names are there for the other files.
files['rl_transport/_run/lua/prelude.lua'] = {new_read_globals = {'KEYS', 'ARGV', 'redis', 'REST'}, new_globals = {}, unused = false}

-- Short paths run before the prelude.
files['**/*short*.lua'] = {new_read_globals = {'KEYS', 'ARGV', 'redis', 'REST', 'args'}, new_globals = {}}
