-- Frees the reader's messages up to `serial`, and reads the later ones. A repeat reads the same.
-- The roster comes only if the caller asks with a version other than the present one.
-- ok <messages> <when a pool last closed> <the roster's version> <the roster>

local stored = call('HMGET', STATE, 'finished_at', 'roster')
local version = stored[2] or '0'
return {'ok', sort_mail(reader, serial, 'consumed'), stored[1] or '0', version,
  roster ~= '' and version ~= roster and call('HGETALL', ROSTER) or {}}
