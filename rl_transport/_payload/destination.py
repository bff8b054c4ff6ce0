"""What a kind of object gives its `Writer`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rl_transport._payload.entry import Entry
from rl_transport._run.client import Seat
from rl_transport._run.replies import Written
from rl_transport._server.script import Script


class Destination(NamedTuple):
    """How a kind of object takes part in a write: its script, and the hooks around that.

    No hook may refer to the handle, or a dropped handle would not be collected at once.
    """

    script: Script[Written]
    arguments: Callable[[Seat, Any], dict[str, Any]] = lambda seat, first: {}
    """The script's own named arguments, for a call that starts with this entry."""
    on_reply: Callable[[Any, list[Any]], None] = lambda reply, taken: None
    """Takes note of the entries that were taken, and raises if the status is an error."""
    on_error: Callable[[], None] = lambda: None
    """Is called when a write ends with an exception."""
    on_undo: Callable[[Any], None] = lambda reply: None
    """Gets the reply to a commit that has run, if the call has failed all the same."""
    room_topics: Callable[[], tuple[str, ...]] = lambda: ("room",)
    """The topics on which the server says that there may be room again."""
    patience: float = 0.02
    """For how many seconds a bundle that fits in part waits for more room before it is split."""
    describe_wait: Callable[[Entry, str], str] | None = None
    """Says why an entry has had no room for so long, if the usual words do not fit."""
    is_atomic: bool = False
    """Whether all the entries of a write must go in one commit."""
    waits_in_line: bool = False
    """Whether an entry that has to wait for room means that any other of its size has to."""
