-- What a pool and its servers say to each other is not stored, so there is nothing to show.

return {'ok'}
