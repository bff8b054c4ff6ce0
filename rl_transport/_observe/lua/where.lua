-- A payload's present location, or nothing if it has been freed.

return call('HGET', LEDGER, id)
