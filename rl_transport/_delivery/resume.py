"""Exact resume: a named reader's checkpoint says which stored items it has trained on."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_transport._base.arguments import integer
from rl_transport._base.errors import Gone
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import spans
from rl_transport._delivery.consumer import Consumer
from rl_transport._delivery.replies import TeamReply
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import PAGE

_FORMAT = 1
_MAX_COVERED = 10**8


def _pages(ranges: list[list[int]]) -> Iterator[list[int]]:
    """The numbers in the ranges, as at least one list."""
    page: list[int] = []
    for first, last in ranges:
        for number in range(first, last + 1):
            page.append(number)
            if len(page) == PAGE:
                yield page
                page = []
    yield page


class Checkpoints:
    """Saves, commits and loads the state of one handle's named reader."""

    def __init__(self, client: ObjectClient, consumer: Consumer[Any]) -> None:
        self._client = client
        self._title, self._noun = client.title, client.type.noun
        self._consumer = consumer
        self._scripts = consumer.scripts
        self._saved: dict[str, Any] | None = None

    def save(self) -> dict[str, Any]:
        groups = {}
        for team in self._named_teams():
            while (found := self._trained(team)) is None:
                pass
            groups[team] = found
        self._saved = {
            **self._identity(),
            "epoch": self._client.seat().member.epoch,
            "born": self._client.seat().fields["born"],
            "groups": groups,
        }
        return self._saved

    def commit(self, state: Mapping[str, Any] | None) -> None:
        self._identity()
        if (state := self._saved if state is None else state) is None:
            raise ValueError("commit() frees what a state covers; call state_dict() and save first")
        for team, (_, trained) in self._covered(state).items():
            for page in _pages(trained):
                self._client.call(self._scripts.commit, page, team=team)

    def load(self, state: Mapping[str, Any]) -> None:
        covered = self._covered(state)
        for name, (committed, trained) in covered.items():
            if (freed := self._committed_besides(name, trained) - committed) > 0:
                raise Gone(
                    f"a later commit has freed {freed} {self._noun} of {self._title} that this "
                    "checkpoint has not trained on. Load the later one, or read on without loading"
                )
        self._saved = dict(state) if state else None
        if covered:
            self.commit(state)
        for name in self._named_teams():
            team = self._consumer.team(name.partition(":")[2])
            with team.turns.take():
                team.start_afresh()
                reply = self._client.call(self._scripts.agree, ticket=team.ticket, proposal=None)
                team.check(TeamReply.read(reply.decision.split()))

    def is_of_this_object(self, state: Mapping[str, Any]) -> bool:
        """False on a new server, where the same ids name other items. Old states lack `born`."""
        seat = self._client.seat()
        born = seat.fields["born"]
        return bool(state["epoch"] == seat.member.epoch and state.get("born", born) == born)

    def _trained(self, name: str) -> dict[str, Any] | None:
        """One team's part of the state. None if another rank committed while it was being read."""
        team = self._consumer.team(name.partition(":")[2])
        step = team.step  # first, since another thread may be taking the next one
        open_steps = {b"%d" % each for each in list(team.open_steps)}
        ids: set[int] = set()
        counts, last_id, last_step = set(), b"", b""
        while True:
            reply = self._client.call(
                self._scripts.trained,
                team=name,
                step=step,
                place=self._consumer.ranks.place,
                token=team.token if team.joined else None,
                last_id=last_id,
                last_step=last_step,
            )
            self._client.check(reply)
            committed, page = reply.committed, reply.page
            counts.add(committed)
            if len(counts) > 1:
                return None
            if not page:
                return {"committed": committed, "trained": spans(sorted(ids))}
            pairs = zip(page[::2], page[1::2], strict=True)
            ids.update(int(key) for key, its_step in pairs if its_step not in open_steps)
            last_id, last_step = page[-2:]

    def _committed_besides(self, team: str, trained: list[list[int]]) -> int:
        """How many items the team has committed that are not among `trained`."""
        total = self._client.call(self._scripts.committed, team=team).total
        for page in _pages(trained):
            while page:
                reply = self._client.call(self._scripts.committed, page, team=team)
                total, page = total - reply.done, page[reply.looked_at :]
        return total

    def _identity(self) -> dict[str, Any]:
        if not self._consumer.reader:
            raise ValueError(
                f'exact resume needs a named reader: pass reader="..." to {self._client.name!r}'
            )
        return {
            "format": _FORMAT,
            "object": self._client.scope,
            "reader": self._consumer.reader,
        }

    def _named_teams(self) -> list[str]:
        """One for each group that this reader has read, in this process or an earlier one."""
        reader = self._identity()["reader"]
        stored = self._client.call(self._scripts.committed, team=f"{reader}:").teams
        names = {
            *map(bytes.decode, stored),
            *(team.name for team in list(self._consumer.teams.here.values())),
        }
        return sorted(name for name in names if name.startswith(f"{reader}:"))

    def _covered(self, state: Mapping[str, Any]) -> dict[str, tuple[int, list[list[int]]]]:
        identity = self._identity()
        if not isinstance(state, Mapping):
            raise TypeError(f"state must come from state_dict(), not be a {type(state).__name__}")
        if not state:
            return {}
        for field, expected in identity.items():
            if state.get(field) != expected:
                raise ValueError(
                    f"the state is not this reader's: its {field} is {state.get(field)!r}, "
                    f"not {expected!r}"
                )
        try:
            is_of_this_object = self.is_of_this_object(state)
            covered = {
                team: (
                    integer("committed", group["committed"]),
                    [
                        [integer("id", first), integer("id", last)]
                        for first, last in group["trained"]
                    ],
                )
                for team, group in state["groups"].items()
            }
        except unless_interrupt(AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the state is damaged: {error!r}") from None
        for team, (_, trained) in covered.items():
            size = sum(abs(last - first) for first, last in trained)
            if size > _MAX_COVERED or not str(team).startswith(f"{self._consumer.reader}:"):
                raise ValueError(f"the state is damaged: its entry {team!r} is impossible")
        nothing: dict[str, tuple[int, list[list[int]]]]
        nothing = {team: (0, []) for team in self._named_teams()}
        return nothing | covered if is_of_this_object else nothing
