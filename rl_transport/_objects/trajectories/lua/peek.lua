-- The layout of a trajectory buffer, if it has the step with this key. Without a key, that is the oldest.

local Log = require('trajectories.log')

local key = tonumber(args.key) or recall('floor')
return key >= recall('floor') and key < recall('end') and {'ok', int(key), {{'', Log.stored_layout()}}} or {'ok'}
