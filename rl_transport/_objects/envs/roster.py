"""Who serves which environment, as far as a pool knows."""

from collections.abc import Collection, Iterable, Mapping

OUTSIDE = "-"
"""The tag of a server that no pool has started."""
_ENDED = "its server has ended as "


class Roster:
    """Follows the stored roster, and tells of each server's departure once.

    A server that the pool starts gets a tag of its own, and only that tag then counts for its
    environments. So the entry of a killed process, which stays until its death is noticed, is
    never taken for its successor.
    """

    def __init__(self, size: int, *, own_servers: bool) -> None:
        self.version = b"-"
        self.seats: dict[int, str] = {}
        self.departures: dict[int, str] = {}
        """Why environments have lost their servers. The pool clears this after acting on it."""
        self._size = size
        self._tags = {} if own_servers else dict.fromkeys(range(size), OUTSIDE)
        self._starting: set[int] = set()
        self._entries: dict[int, str] = {}

    def unserved(self, ids: Iterable[int]) -> list[int]:
        return [number for number in ids if number not in self.seats]

    def vacant(self, ids: Iterable[int]) -> list[int]:
        """Those that have no server, and none on its way."""
        return [number for number in self.unserved(ids) if number not in self._starting]

    def served_by(self, seats: Collection[bytes]) -> list[int]:
        return sorted(number for number, seat in self.seats.items() if seat.encode() in seats)

    def expect(self, ids: range, tag: str) -> None:
        """A server with this tag is being started."""
        self._tags.update(dict.fromkeys(ids, tag))
        self._starting.update(ids)

    def dismiss(self, ids: range, note: str) -> None:
        """The pool's own server has ended."""
        for number in ids:
            # The pool knows more of a death than the run does, such as the exit code.
            is_news = number in self.seats or number in self._starting
            if is_news or self.departures.get(number) == _ENDED + "dead":
                self.departures[number] = note
            self._tags.pop(number, None)
            self.seats.pop(number, None)
        self._starting.difference_update(ids)

    def update(self, version: bytes, entries: Mapping[str, str], since: int) -> None:
        """Safe to repeat. An unknown server that ended before `since` is not reported."""
        for env, entry in entries.items():
            number = int(env)
            if number < self._size and self._entries.get(number) != entry:
                self._update_one(number, entry, since)
                self._entries[number] = entry
        self.version = version

    def _update_one(self, number: int, entry: str, since: int) -> None:
        seat, tag, *ending = entry.split(" ", 3)
        known, is_ours = self.seats.get(number), tag == self._tags.get(number)
        if known not in (None, seat):
            self.departures[number] = "another server has taken its place"
        if is_ours and ending:
            has_failed = int(ending[0]) >= since and ending[1].startswith(("failed", "dead"))
            if has_failed or known == seat or number in self._starting:
                self.departures[number] = _ENDED + ending[1].rstrip()
        if is_ours and not ending:
            self.seats[number] = seat
        else:
            self.seats.pop(number, None)
        if is_ours:
            self._starting.discard(number)
