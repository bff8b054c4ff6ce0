"""How data-parallel ranks agree on the outcome of a fetch."""

from collections.abc import Callable
from typing import Any

from rl_transport._delivery.team import Team, outcome_of
from rl_transport._errors import Timeout
from rl_transport._run.waiting import Signal, Wait
from rl_transport._text import duration


def agreed_outcome(
    team: Team,
    agree: Callable[[bytes | None], list[Any]],
    look: Callable[[], list[Any]],
    wait: Wait,
    signal: Signal,
    describe: Callable[[str], str],
) -> list[bytes]:
    """What `look` gave to the first rank for which it was not to wait: a status and two words."""

    def ask(give_up: bool) -> list[Any]:
        decision: bytes = agree(None)[0]
        if decision == b"waiting":
            seen = look()
            if seen[0] == b"waiting" and not give_up:
                return seen
            decision = agree(b"timeout" if seen[0] == b"waiting" else b" ".join(seen))[0]
        return decision.split(b" ", 2)

    reply, timeout = outcome_of(ask, team, wait, signal, describe)
    team.step += 1
    if reply[0] == b"timeout":
        raise timeout or Timeout(f"another rank has timed out: {describe(duration(wait.elapsed))}")
    return reply
