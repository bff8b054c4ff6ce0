"""A reader's wait for each new version, and a trainer's wait for its readers."""

from collections.abc import Callable

from rl_transport._base.errors import Finished
from rl_transport._base.operations import limit_time
from rl_transport._base.text import printable
from rl_transport._objects.weights import scripts
from rl_transport._run.client import ObjectClient
from rl_transport._run.launch import read_launch
from rl_transport._run.waiting import rounds
from rl_transport._values.items import Item


class Follower:
    """Follows one launch after another for a handle."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._token = ""
        """Of the launch that it has seen under way."""
        self._followed = ""
        """Of the last launch whose end it has reported."""

    def next_version(self, load: Callable[[], Item | None], timeout: float | None) -> Item:
        limit_time(timeout)
        client = self._client

        def describe(elapsed: str) -> str:
            unless = "" if self._token else ". No launch is under way, so none can end this wait"
            return f"{client.title} have had no new version for {elapsed}{unless}"

        for _ in rounds(client.signal("data", counter="reader_wait_us"), describe):
            # Asking first means that the launch's last version is not missed.
            launch = client.with_seat(lambda seat: read_launch(seat.member, self._token))
            if launch.is_under_way and not self._token:
                self._token = launch.token
            if self._token in ("", launch.token) and (item := load()) is not None:
                return item
            if launch.has_ended and (self._token or launch.token) != self._followed:
                break
        self._followed, self._token = self._token or launch.token, ""
        raise Finished("the launch has ended")


def wait_loaded(client: ObjectClient, label: int, serial: int, readers: int) -> None:
    def describe(elapsed: str) -> str:
        return (
            f"{reply.loaded} of {readers} readers have v{label} of {client.title} after {elapsed}"
        )

    for _ in rounds(client.signal("loaded", "data", counter="writer_wait_us"), describe):
        opened = client.seat().fields["opened"]
        reply = client.call(scripts.LOADED, serial=serial, readers=readers, opened=opened)
        if reply.status != b"waiting":
            break
    client.check(
        reply, label=label, cause=lambda: printable(reply.cause.decode(errors="replace").rstrip())
    )
