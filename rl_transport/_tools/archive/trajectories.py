"""Saving a trajectory buffer, and restoring one."""

import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rl_transport._base.errors import Gone, TransportError, Unavailable
from rl_transport._base.text import shown
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer
from rl_transport._objects.trajectories.snapshots import Restorer, Scan, Stretch, keeping_all
from rl_transport._tools.archive.lineage import Lineage
from rl_transport._tools.archive.places import Place, importing, parquet_path
from rl_transport._tools.archive.rows import Owner
from rl_transport._tools.archive.settings import SavedSettings
from rl_transport._tools.archive.verbatim import check, origin_of


def holds_steps(source: Place) -> bool:
    """Whether it is the snapshot of a trajectory buffer."""
    path = parquet_path(source)
    if path is None or path.is_dir():
        return False
    with importing("parquet"):
        from rl_transport._tools.archive.parquet import format
    with format.opened(path) as file:
        return format.header_of(file, shown(str(path))).get("kind") == "trajectories"


def save(buffer: TrajectoryBuffer, target: Place, stop: threading.Event | None) -> int:
    path = _file(target)
    with importing("parquet"):
        from rl_transport._tools.archive.parquet.steps import write_steps
    scan = Scan(buffer)
    stretches = _until(stop, scan.stretches())
    lineage, fingerprint = Lineage(buffer), uuid.uuid4().hex
    try:
        lineage.note_saved(fingerprint)
        origin, loaded = origin_of(buffer), lineage.loaded_from()
        return write_steps(path, origin, scan.settings, scan.layout, stretches, fingerprint, loaded)
    except (Gone, Unavailable) as error:
        error.args = (f"{str(error).rstrip('.')}. Nothing was saved",)
        raise


def restore(
    source: Place,
    buffer: TrajectoryBuffer,
    wanted: Mapping[str, str | None],
    timeout: float | None,
    stop: threading.Event | None,
) -> int:
    path = _file(source)
    with importing("parquet"):
        from rl_transport._tools.archive.parquet import format, steps
    count, has_begun = 0, False
    try:
        with format.opened(path) as file, contextlib.ExitStack() as stack:
            snapshot = steps.StepFile(file, shown(str(path)))
            if any(value not in (None, snapshot.header.get(key)) for key, value in wanted.items()):
                return 0
            owner = Owner(str(snapshot.header.get("run")), str(snapshot.header.get("name")))
            snapshots = {owner: format.fingerprint_of(file, snapshot.header)}
            if stack.enter_context(Lineage(buffer).restoring(snapshots, timeout, stop)):
                return 0
            settings = SavedSettings(buffer, snapshot.header["settings"], is_resumed=False)
            for _ in _until(stop, snapshot.stretches()):
                pass  # damage is found before anything is loaded
            restorer = snapshot.layout and Restorer(buffer, snapshot.layout, timeout)
            settings.restore()
            with keeping_all(buffer, snapshot.header["settings"].get("max_bytes")):
                if restorer:
                    has_begun = True
                    with contextlib.closing(restorer):
                        for stretch in _until(stop, snapshot.stretches()):
                            restorer.write(stretch)
                            count += stretch.steps
    except TransportError as error:
        outcome = "Nothing was loaded"
        if has_begun:
            outcome = f"About {count} steps were loaded; clear the buffer before you load again"
        error.args = (f"{str(error).rstrip('.')}. {outcome}",)
        raise
    return count


def _file(place: Place) -> Path:
    path = parquet_path(place)
    if path is None or path.is_dir():
        raise ValueError("the snapshot of a TrajectoryBuffer is one file that ends in .parquet")
    return path


def _until(stop: threading.Event | None, stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    for stretch in stretches:
        check(stop)
        yield stretch
