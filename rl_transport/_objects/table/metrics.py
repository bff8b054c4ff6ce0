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


def log_metric(client: ObjectClient, key: str, value: Any, append: bool) -> None:
    data = dumps(value, allow_pickle=client.membership.allow_pickle)
    if len(data) > MAX_INLINE_BYTES:
        raise ValueError(f"a metric's value takes at most {amount(MAX_INLINE_BYTES)}")
    named: dict[str, Any] = {"key": word("key", key), "value": data, "append": bool(append)}
    if client.call(scripts.LOG, most=MAX_BATCH, **named).status == b"full":
        raise Full(f"metric {key!r} has {MAX_BATCH:,} values; call metrics(reset=True)")


def read_metrics(client: ObjectClient, reset: bool) -> dict[str, Any]:
    found, read, allow_pickle = {}, [], client.membership.allow_pickle
    is_appended = {
        key: flag == b"1"
        for listed in scan(client.call, scripts.METRIC_NAMES)
        for key, flag in zip(listed.names[::2], listed.names[1::2], strict=True)
    }
    for key, frames in _frames(client, sorted(is_appended)).items():
        if values := [loads(frame, allow_pickle=allow_pickle) for frame in frames]:
            found[unescape(key)] = values if is_appended[key] else values[0]
            read += [key, len(values)] if is_appended[key] else []
    for page in pages(read if reset else []):
        client.call(scripts.FORGET, page)
    return found


def _frames(client: ObjectClient, keys: list[bytes]) -> dict[bytes, list[bytes]]:
    found: dict[bytes, list[bytes]] = {key: [] for key in keys}
    while keys:
        page = client.call(scripts.METRICS, keys[:PAGE], skip=len(found[keys[0]]))
        for key, frames in zip(keys, page.lists, strict=False):
            found[key] += frames
        keys = keys[len(page.lists) - page.has_more :]
    return found
