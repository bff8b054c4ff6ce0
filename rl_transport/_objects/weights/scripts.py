"""The scripts of weights."""

from rl_transport._run.scripts import Kind

KIND = Kind("weights")

PUBLISH = KIND.write("publish", "", "any: #taken #label #serial")
BEGIN = KIND.repeatable("begin", "draft", "ok: #has_deltas #losses #newest retained")
UPLOAD = KIND.write("upload", "draft", "any: #taken id location")
REUSE = KIND.once("reuse", "draft id")
ABANDON = KIND.repeatable("abandon", "draft")
NOTE_MOVE = KIND.repeatable("note_move", "id checksum")

MEET = KIND.repeatable(
    "meet",
    "#rank #world_size token #has_met #attempt #call #stage message",
    "at: #stage #posted has_posted verdict | over: outcome | missing: ranks",
)
POSTS = KIND.repeatable("posts", "ticket #stage #first", "ok: posts")
RULE = KIND.repeatable("rule", "ticket verdict outcome")

PIN = KIND.repeatable(
    "pin",
    "read #after #min_version label",
    "ok: #serial #label #ordinal record #in_pieces retained",
)
CHAIN = KIND.repeatable("chain", "upload shortcut #most", "ok: chain shortcut checksum")
UNPIN = KIND.repeatable("unpin", "read has ordinal on_host")
UNPIN.is_counted = UNPIN.stores = True
DROP = KIND.once("drop", "serial outcome")
RETAIN = KIND.once("retain", "label")
IN_SLOTS = KIND.repeatable("in_slots", "label", "ok: locations")
RELEASE = KIND.once("release", "label")
LABELS = KIND.repeatable("labels", "after", "ok: entries")
