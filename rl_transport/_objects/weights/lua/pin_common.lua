-- The usual read: a poll that finds nothing newer.

return args.label == '' and recall('serial') <= args.after and recall('serial') > recall('earlier') and {'none'}
