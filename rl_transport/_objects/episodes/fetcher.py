"""The trainer's end of episodes."""

from collections.abc import Iterable, Iterator
from typing import Any

from rl_transport._base.arguments import MAX_BATCH, STORED, integer, integers, texts
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.team import Ranks
from rl_transport._objects.episodes import scripts
from rl_transport._objects.episodes.batches import batches
from rl_transport._objects.episodes.fetching import Fetching, Order
from rl_transport._objects.episodes.scripts import padded
from rl_transport._payload.reader import reading
from rl_transport._run.beginning import begin
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._server.names import escape
from rl_transport._values.items import Batch


class TrainerFetcher(Handle):
    """Requests episodes by number and reads them.

    Fetching deletes nothing: `Batch.ack` and `discard` do. With `agents`, each value is
    `{agent: episode}`, all from one worker's attempt. `max_bytes` (2 GiB unless stored otherwise)
    bounds what workers may store ahead of demand.

    Fetchers with `rank` and `world_size` make the same calls and have the same outcome. Each gets
    every `world_size`-th of the episodes.
    """

    @operation
    def __init__(
        self,
        run: Run,
        *,
        name: str = "episodes",
        agents: Iterable[str] | None = None,
        max_bytes: int | str = STORED,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._ranks = Ranks.checked(rank, world_size)
        names = None if agents is None else texts("agents", agents)
        fields = {"role": "fetcher", "agents": " ".join(map(escape, names or ())), "rank": rank}
        self._client = ObjectClient(run, name, scripts.FETCHER, {"max_bytes": max_bytes}, fields)
        self._fetching = Fetching(self._client, names, self._ranks)

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.world_size

    @property
    def replica_size(self) -> int:
        return self._ranks.replica_size

    @operation
    def fetch(
        self,
        numbers: Iterable[int],
        *,
        at_least: int | None = None,
        max_steps: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Batch:
        """Request episodes, wait for them, and return them in the order asked.

        With `at_least`, returns all that are there as soon as that many are. With `max_steps`,
        returns the longest prefix whose steps stay within the cap, at least one episode, and
        discards the other numbers.
        """
        wanted = integers("numbers", numbers)
        if len(set(wanted)) < len(wanted):
            raise ValueError("numbers must not hold a number twice")
        order = Order(wanted, len(wanted))
        if at_least is not None and max_steps is not None:
            raise ValueError("give at_least or max_steps, not both")
        if at_least is not None:
            order.at_least = integer("at_least", at_least, 0, len(wanted))
        if max_steps is not None:
            order.max_steps = integer("max_steps", max_steps, 1)
        limit_time(timeout)
        return self._fetching.fetch(order, reading(copy, device))

    def batches(
        self,
        size: int,
        *,
        ahead: int = 0,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Iterator[Batch]:
        """Batches of `size` numbers, on from the lowest that is not freed. Acknowledge each.

        `ahead` more batches are requested in advance. A released batch comes again. When the
        trainer has finished or every worker has closed, what is still stored follows, and then the
        iteration ends. `timeout` applies to each batch. With ranks, each gets `size` episodes, a
        released batch does not come again, and a last few that do not divide evenly stay stored.
        """
        ranks = self._ranks.world_size
        size = integer("size", size, 1, MAX_BATCH // ranks) * ranks
        span = size * (1 + integer("ahead", ahead, 0, MAX_BATCH // size - 1))
        return batches(self._fetching, size, span, reading(copy, device), timeout)

    @operation
    def request(self, numbers: Iterable[int], *, again: bool = False) -> None:
        """Ask for episodes without waiting. With `again`, any worker may play the missing ones."""
        self._client.call(
            scripts.REQUEST, list(map(padded, integers("numbers", numbers))), again=again
        )

    @operation
    def discard(self, numbers: Iterable[int]) -> None:
        """Free numbers without using them. Nobody is asked to play them any more."""
        self._fetching.free(integers("numbers", numbers), b"", "dropped_discarded")

    @operation
    def restart(self, at: int = 0) -> None:
        """Drop every stored episode, claim and `finish`, and number on from `at`.

        It first begins a launch, as `Run.begin` does.
        """
        at = integer("at", at)
        self._client.seat()  # a closed fetcher begins nothing
        begin(self._client.membership)
        self._fetching.round = self._client.call(scripts.RESTART, at=at).round

    @operation
    def finish(self) -> None:
        """End the `requests()` of every publisher that is open now."""
        self._client.call(scripts.FINISH)
