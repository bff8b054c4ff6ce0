"""The public methods that every object's handle has."""

from types import TracebackType
from typing import Any, TypeVar

from rl_transport._base.operations import limit_time, operation
from rl_transport._run.client import ObjectClient
from rl_transport._run.membership import limit_closing

_HandleT = TypeVar("_HandleT", bound="Handle")


class Handle:
    """Each kind of handle makes its client, and then the parts that work through it."""

    _client: ObjectClient

    @property
    def name(self) -> str:
        return self._client.name

    @operation
    def stats(self) -> dict[str, Any]:
        """The object's counters, over all its handles, as a flat dict."""
        return self._client.inspect().stats

    @operation
    def configure(self, **settings: Any) -> None:
        """Change stored settings, for every handle on this object."""
        self._client.configure(settings)

    @operation
    def delete(self) -> None:
        """Remove the object with all that it holds, and close this handle.

        Its other handles raise `Gone`. The name is then free for a new object.
        """
        self._client.delete()

    @operation
    def close(self, timeout: float | None = None) -> None:
        """Confirm this handle's writes and give back what it holds. Stored data stays."""
        limit_time(timeout)
        self._client.close(None)

    def __enter__(self: _HandleT) -> _HandleT:
        return self

    @operation
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        limit_closing(error)
        self._client.close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self).__name__
        raise TypeError(f"a {kind} cannot be pickled; pass its run, and open it in that process")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in run {self._client.membership.name!r}>"


def client_of(handle: Handle) -> ObjectClient:
    """For the library's own tools that are given a user's handle."""
    return handle._client
