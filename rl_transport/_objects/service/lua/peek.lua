-- A request is not stored, so there is nothing to show.

return {'ok'}
