"""The scripts of weights."""

from rl_transport._objects.weights import replies
from rl_transport._objects.weights.moves import before_move
from rl_transport._run.scripts import Kind

KIND = Kind("weights", before_move=before_move)

PUBLISH = KIND.write("publish", "").replying(replies.Publication)
BEGIN = KIND.repeatable("begin", "draft").replying(replies.Begun)
UPLOAD = KIND.write("upload", "draft").replying(replies.Uploaded)
REUSE = KIND.once("reuse", "draft id")
ABANDON = KIND.repeatable("abandon", "draft")

_ATTENDEE = "#rank #world_size token #has_met #attempt #call"
MEET = KIND.repeatable("meet", f"{_ATTENDEE} #stage message").replying(replies.Met)
GIVE_UP = KIND.repeatable("give_up", f"{_ATTENDEE} failure").replying(replies.Met)
MISSING_RANKS = KIND.repeatable("missing_ranks", "#rank #world_size").replying(replies.MissingRanks)
POSTS = KIND.repeatable("posts", "ticket #stage #first").replying(replies.Listed)
RULE = KIND.repeatable("rule", "ticket verdict outcome")

PIN = KIND.repeatable("pin", "read #after #min_version label #trains").replying(replies.Pinned)
KIND.add_common_case(PIN)
LOADED = KIND.repeatable("loaded", "serial #readers #opened").replying(replies.Loaded)
CHAIN = KIND.repeatable("chain", "upload shortcut #most").replying(replies.Chain)
UNPIN = KIND.repeatable("unpin", "read has ordinal on_host")
UNPIN.is_counted = UNPIN.stores = True
DROP = KIND.once("drop", "serial outcome")
RETAIN = KIND.once("retain", "label")
IN_SLOTS = KIND.repeatable("in_slots", "label").replying(replies.Listed)
RELEASE = KIND.once("release", "label")
LABELS = KIND.repeatable("labels", "after").replying(replies.Listed)
