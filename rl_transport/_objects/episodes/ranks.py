"""How data-parallel ranks agree on the outcome of a fetch."""

from collections.abc import Callable

from rl_transport._base.errors import Timeout
from rl_transport._base.operations import elapsed
from rl_transport._base.text import duration
from rl_transport._delivery.team import Team, outcome_of
from rl_transport._objects.episodes.scripts import DECISION
from rl_transport._run.waiting import Signal
from rl_transport._server.connection import as_words
from rl_transport._server.script import Reply


def agreed_outcome(
    team: Team,
    agree: Callable[[bytes | None], bytes],
    look: Callable[[], Reply],
    signal: Signal,
    describe: Callable[[str], str],
) -> Reply:
    """The first reply of `look`, on any rank, that is not "waiting". It may have two fields."""

    def ask(give_up: bool) -> Reply:
        decision = agree(None)
        if decision == b"waiting":
            seen = look()
            if seen.status == b"waiting" and not give_up:
                return seen
            is_late = seen.status == b"waiting"
            decision = agree(b"timeout" if is_late else b" ".join(as_words(vars(seen).values())))
        return DECISION.read(decision.split(b" ", 2))

    reply, timeout = outcome_of(ask, team, signal, describe)
    team.step += 1
    if reply.status == b"timeout":
        raise timeout or Timeout(f"another rank has timed out: {describe(duration(elapsed()))}")
    return reply
