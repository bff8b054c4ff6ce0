"""The scripts that objects share, as they are joined with one kind's modules."""

from rl_transport._run.scripts import Call, Kind, Scripts
from rl_transport._server.script import ReplyFields

TEAM_REPLIES = "rank_closed rank_failed: #place"
DECISION = ReplyFields(TEAM_REPLIES)


def agree(kind: Kind) -> Call:
    return Scripts("delivery", kind.name).repeatable("agree", "ticket proposal", "ok: decision")


def finish(kind: Kind) -> Call:
    return Scripts("delivery", kind.name).once("finish")


class LeaseScripts:
    """`refusals` are the replies to a take that only this kind of object has."""

    def __init__(self, kind: Kind, refusals: str = "") -> None:
        scripts = Scripts("delivery", kind.name)
        self.take = scripts.once(
            "take",
            "group #most #least ticket #copies opened #give_up",
            "ok: number #is_borrowed #widest #remaining common_note own_note #pages | "
            f"finished: #remainder | spent: #count | {TEAM_REPLIES} | {refusals}",
            details="delivery.taking.take_details",
        )
        self.end_lease = scripts.job("end_lease", "number holder action group", "ok: #refused")
        self.deliver = scripts.repeatable("deliver", "name", "ok: page")
        self.trained = scripts.repeatable(
            "trained", "team step place token last_step last_id", "ok: committed page"
        )
        self.commit = scripts.job("commit", "team")
        self.committed = scripts.repeatable("committed", "team", "ok: total done teams looked_at")
        self.agree = agree(kind)
        self.finish = finish(kind)
