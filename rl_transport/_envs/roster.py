"""Who serves which environment, as far as a pool knows."""

from collections.abc import Iterable, Mapping

OUTSIDE = "-"
"""The tag of a server that no pool has started."""


class Roster:
    """Follows the stored roster, and tells of each server's departure once.

    A server that the pool starts gets a tag of its own, and only that tag then counts for its
    environments. So the entry of a killed process, which stays until its heartbeat is missed, is
    never taken for its successor.
    """

    def __init__(self, size: int, *, own_servers: bool) -> None:
        self.version = b"-"
        self.seats: dict[int, str] = {}
        self._size = size
        self._tags = {} if own_servers else dict.fromkeys(range(size), OUTSIDE)
        self._starting: set[int] = set()
        self._entries: dict[int, str] = {}

    def unserved(self, ids: Iterable[int]) -> list[int]:
        return [number for number in ids if number not in self.seats]

    def vacant(self, ids: Iterable[int]) -> list[int]:
        """Those that have no server, and none on its way."""
        return [number for number in self.unserved(ids) if number not in self._starting]

    def expect(self, ids: range, tag: str) -> None:
        """A server with this tag is being started."""
        self._tags.update(dict.fromkeys(ids, tag))
        self._starting.update(ids)

    def dismiss(self, ids: range, note: str) -> dict[int, str]:
        """The pool's own server has ended. Returns the departures that are news."""
        departures = {n: note for n in ids if n in self.seats or n in self._starting}
        for number in ids:
            self._tags.pop(number, None)
            self.seats.pop(number, None)
        self._starting.difference_update(ids)
        return departures

    def update(self, version: bytes, entries: Mapping[str, str], since: int) -> dict[int, str]:
        """Returns why environments have lost their servers. Strangers' earlier ends are no news."""
        self.version = version
        departures = {}
        for env, entry in entries.items():
            number = int(env)
            if number >= self._size or self._entries.get(number) == entry:
                continue
            self._entries[number] = entry
            seat, tag, *ending = entry.split(" ", 3)
            known = self.seats.pop(number, None)
            if known not in (None, seat):
                departures[number] = "another server has taken its place"
            if tag != self._tags.get(number):
                continue
            was_expected = known == seat or number in self._starting
            self._starting.discard(number)
            if not ending:
                self.seats[number] = seat
            elif was_expected or (
                int(ending[0]) >= since and ending[1].startswith(("failed", "dead"))
            ):
                departures[number] = f"its server has ended as {ending[1].rstrip()}"
        return departures
