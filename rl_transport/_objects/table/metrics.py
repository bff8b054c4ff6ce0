"""Small values that a table's stages log beside its rows."""

from typing import Any

from rl_transport._base.arguments import MAX_BATCH
from rl_transport._base.errors import Full
from rl_transport._base.text import amount
from rl_transport._objects.table import scripts
from rl_transport._payload.carriers import MAX_INLINE_BYTES
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import PAGE, pages, scan
from rl_transport._server.names import unescape, word
from rl_transport._values.codec import dumps, loads


class Metrics:
    """Writes and reads the metrics of one table."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client

    def log(self, key: str, value: Any, append: bool) -> None:
        data = dumps(value, allow_pickle=self._client.membership.allow_pickle)
        if len(data) > MAX_INLINE_BYTES:
            raise ValueError(f"a metric's value takes at most {amount(MAX_INLINE_BYTES)}")
        named: dict[str, Any] = {"key": word("key", key), "value": data, "append": bool(append)}
        if self._client.call(scripts.LOG, most=MAX_BATCH, **named).status == b"full":
            raise Full(f"metric {key!r} has {MAX_BATCH:,} values; call metrics(reset=True)")

    def read(self, reset: bool) -> dict[str, Any]:
        found, read, allow_pickle = {}, [], self._client.membership.allow_pickle
        is_appended = self._metric_keys()
        for key, frames in self._metric_frames(sorted(is_appended)).items():
            if values := [loads(frame, allow_pickle=allow_pickle) for frame in frames]:
                found[unescape(key)] = values if is_appended[key] else values[0]
                read += [key, len(values)] if is_appended[key] else []
        for page in pages(read if reset else []):
            self._client.call(scripts.FORGET, page)
        return found

    def _metric_keys(self) -> dict[bytes, bool]:
        """Each metric, and whether it is a list."""
        found: dict[bytes, bool] = {}
        for page in scan(self._client.call, scripts.METRIC_NAMES):
            flat = page.names
            found.update(zip(flat[::2], (word == b"1" for word in flat[1::2]), strict=True))
        return found

    def _metric_frames(self, keys: list[bytes]) -> dict[bytes, list[bytes]]:
        found: dict[bytes, list[bytes]] = {key: [] for key in keys}
        while keys:
            page = self._client.call(scripts.METRICS, keys[:PAGE], skip=len(found[keys[0]]))
            for key, frames in zip(keys, page.lists, strict=False):
                found[key] += frames
            keys = keys[len(page.lists) - page.has_more :]
        return found
