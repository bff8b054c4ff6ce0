-- Notes that the caller reads from its object. A handle that has neither read nor written may yet turn out a writer.

call('HSET', PREFIX .. 'seat:' .. ME, 'has_read', 1)
return {'ok'}
