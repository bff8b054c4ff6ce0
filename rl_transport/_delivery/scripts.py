"""The scripts that objects share, as they are joined with one kind's modules."""

from rl_transport._delivery import replies
from rl_transport._run.scripts import Kind, Scripts
from rl_transport._server.replies import Reply
from rl_transport._server.script import Script


def agree(kind: Kind) -> Script[replies.Agreed]:
    return (
        Scripts("delivery", kind.name)
        .repeatable("agree", "ticket proposal")
        .replying(replies.Agreed)
    )


def finish(kind: Kind) -> Script[Reply]:
    return Scripts("delivery", kind.name).once("finish")


class SnapshotScripts:
    """The scripts by which a kind of buffer remembers its snapshots."""

    def __init__(self, kind: Kind) -> None:
        scripts = Scripts("delivery", kind.name)
        self.begin_restore = scripts.repeatable("begin_restore", "name").replying(
            replies.RestoreBegun
        )
        self.end_restore = scripts.repeatable("end_restore", "#is_complete")
        self.note_saved = scripts.repeatable("note_saved", "fingerprint")
        self.loaded_from = scripts.repeatable("loaded_from").replying(replies.LoadedFrom)


class LeaseScripts:
    """The scripts of a kind whose items are leased. It may have replies of its own to a take."""

    def __init__(self, kind: Kind, taken: type[replies.Taken] = replies.Taken) -> None:
        scripts = Scripts("delivery", kind.name)
        self.take = scripts.once(
            "take",
            "group #most #least ticket #copies opened #give_up",
            details="delivery.taking.take_details",
        ).replying(taken)
        self.end_lease = scripts.job("end_lease", "number holder action group").replying(
            replies.LeaseEnded
        )
        self.deliver = scripts.repeatable("deliver", "name").replying(replies.Delivered)
        self.trained = scripts.repeatable(
            "trained", "team step place token last_step last_id"
        ).replying(replies.Trained)
        self.commit = scripts.job("commit", "team")
        self.committed = scripts.repeatable("committed", "team").replying(replies.Committed)
        self.agree = agree(kind)
        self.finish = finish(kind)
