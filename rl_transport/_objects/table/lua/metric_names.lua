-- Lists one page of the metrics: each key, and whether it is appended to. Reads only.

local page = call('HSCAN', OBJECT .. 'metrics', args.cursor, 'COUNT', PAGE)
return {'ok', page[1], page[2]}
