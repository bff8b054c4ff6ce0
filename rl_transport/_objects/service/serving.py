"""A service's server, as the run knows it."""

import time
from typing import Any

from rl_transport._base.errors import Full
from rl_transport._channel.responder import Responder
from rl_transport._objects.service import scripts
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import POLL_SECONDS


class ServiceResponder(Responder):
    """Lists itself for callers to find, and reports its counters about once a second."""

    def __init__(self, client: ObjectClient, **options: Any) -> None:
        super().__init__(client, **options)
        self.waits_since: float | None = None

    def _announce(self, seat: Seat, file: str) -> None:
        totals = [word for pair in list(self.counts.items()) for word in pair]
        since = self.waits_since
        is_idle = since is not None and time.monotonic() - since > POLL_SECONDS
        named = {"file": file, "unanswered": self.unanswered, "is_idle": is_idle}
        reply = self.client.with_seat(
            lambda now: now is seat and self.client.call_from(seat, scripts.SERVE, totals, **named)
        )
        if not reply:
            self.note_news()
        elif reply.status == b"crowded":
            raise Full(
                f"{self.client.title} has {scripts.MOST_SERVERS:,} servers, which is the most"
            )

    def report(self) -> None:
        """Bring the counters up to date now."""
        with self._lock:  # or it might be listed without the socket that it is just opening
            seat, file = self._seat, self._file
        if seat is not None and self.failure is None:
            self._announce(seat, file)

    def part(self) -> None:
        super().part()
        self.report()

    def describe(self, elapsed: str) -> str:
        return f"{self.client.title} has had no call for {elapsed}"
