-- Lists the latest drops, newest first. Reads only.

return {'ok', call('LRANGE', DROPS, 0, -1)}
