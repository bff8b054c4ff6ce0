"""Noticing that a job only waits."""

import contextlib
import math
import time

import rl_transport as rt

_LOOK_SECONDS = 1.0


class Stall:
    """A stretch of time in which somebody in the run waits, and nothing is written or read."""

    def __init__(self, url: str, run_name: str, seconds: float) -> None:
        self.seconds, self.diagnosis = seconds, ""
        self._url, self._run_name = url, run_name
        self._counters: object = None
        self._looked = self._since = -math.inf

    def has_lasted(self) -> bool:
        """Call it often: it knows only what it has seen."""
        if self.seconds < math.inf and (now := time.monotonic()) > self._looked + _LOOK_SECONDS:
            before, self._counters, self._looked = self._counters, self._look(), now
            if self._counters is None or self._counters != before:
                self._since = now
        return self._looked > self._since + self.seconds

    def _look(self) -> object:
        """None unless somebody waits."""
        with contextlib.suppress(rt.TransportError), rt.Observer(self._url) as observer:
            status = observer.status(self._run_name)
            self.diagnosis = status["diagnosis"]
            if any(entry["waits"] for entry in status["objects"]):
                return [
                    [entry["stats"].get(name) for name in ("produced", "consumed", "sampled")]
                    for entry in status["objects"]
                ]
        return None
