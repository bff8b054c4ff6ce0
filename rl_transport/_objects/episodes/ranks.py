"""How data-parallel ranks agree on the outcome of a fetch."""

from collections.abc import Callable

from rl_transport._base.operations import elapsed
from rl_transport._base.text import duration
from rl_transport._delivery.team import Team, outcome_of
from rl_transport._objects.episodes.replies import Decision, Outcome
from rl_transport._run.refusals import REFUSALS
from rl_transport._run.waiting import Signal
from rl_transport._server.connection import as_words


def agreed_outcome(
    team: Team,
    agree: Callable[[bytes | None], bytes],
    look: Callable[[], Outcome],
    signal: Signal,
    describe: Callable[[str], str],
) -> Decision:
    """The first reply of `look`, on any rank, that is not "waiting". It may have two fields."""

    def ask(give_up: bool) -> Decision:
        decision = agree(None)
        if decision == b"waiting":
            seen = look()
            if seen.status == b"waiting" and not give_up:
                return Decision.read([b"waiting"])
            is_late = seen.status == b"waiting"
            decision = agree(b"timeout" if is_late else b" ".join(as_words(seen.as_list())))
        return Decision.read(decision.split(b" ", 2))

    reply, timeout = outcome_of(ask, team, signal, describe)
    team.step += 1
    if reply.status == b"timeout":
        raise timeout or REFUSALS[reply.status].raised_for(
            {"waited": describe(duration(elapsed()))}
        )
    return reply
