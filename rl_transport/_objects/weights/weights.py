"""The handle on one named series of weights."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rl_transport._base.arguments import STORED, flag, integer, version_label
from rl_transport._base.errors import Gone
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import dismiss, limit_time, on_failure, operation
from rl_transport._base.text import listing, log
from rl_transport._delivery.consumer import until_finished
from rl_transport._delivery.team import Ranks
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.assembling import Use
from rl_transport._objects.weights.downloading import Downloader
from rl_transport._objects.weights.fill import Torn, device_for, fill, may_take_a_part
from rl_transport._objects.weights.following import Follower, wait_loaded
from rl_transport._objects.weights.handover import Handover
from rl_transport._objects.weights.last_read import LastRead
from rl_transport._objects.weights.opened import OpenVersion
from rl_transport._objects.weights.publishing import Publisher
from rl_transport._objects.weights.reading import UNREADABLE, Read, Wanted
from rl_transport._objects.weights.refusals import REFUSALS
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.reader import Lost, Reader, reading
from rl_transport._payload.record import NO_LABELS, pack_record, parse_location
from rl_transport._payload.writer import warn_once
from rl_transport._run.block import CUT_SHORT
from rl_transport._run.client import ObjectClient, ObjectType, Seat
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.settings import Setting, positive
from rl_transport._run.waiting import WaitingLock, rounds
from rl_transport._values.items import Item

T = TypeVar("T")

_SETTINGS = {"keep": Setting(2, positive), "delta": Setting(False, flag)}
_WEIGHTS = ObjectType(scripts.KIND, _SETTINGS, "Weights", "versions", refusals=REFUSALS)


class Weights(Handle):
    """Publishes weights, or reads them. A reader always gets one whole version.

    Versions are ordered by publication; their number is only a label. The newest `keep` (2 unless
    stored otherwise) stay stored, and so does any that is retained or being read. With `delta`, a
    version travels as the elements that have changed. With `rank` and `world_size`, each rank of a
    trainer publishes its own shards.
    """

    @operation
    def __init__(
        self,
        run: Run,
        name: str = "policy",
        *,
        keep: int = STORED,
        delta: bool = STORED,
        via: str = "auto",
        compress: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        checked_via(via)
        flag("compress", compress)
        ranks = Ranks.checked(rank, world_size)
        fields = {"role": "weights"} | ({} if rank is None else ranks._asdict())
        settings = {"keep": keep, "delta": delta}
        self._client = ObjectClient(run, name, _WEIGHTS, settings, fields, reads=rank is None)
        self._title = title = self._client.title
        warn = functools.partial(warn_once, title, set(), "room")
        self._publisher = Publisher(
            self._client, via, compress, None if rank is None else ranks, warn
        )
        self._reader = Reader(self._client, lambda label: f"v{label} of {title}")
        self._downloader = Downloader(self._client, warn)
        self._reading = PerProcess(lambda: WaitingLock("reading weights"))
        self._handover = PerProcess(Handover)
        self._read_ids = itertools.count()
        self._last = LastRead(self._client)
        self._follower = Follower(self._client)
        self._awaits_launch = False
        """Whether the last attempt to read has found only an earlier launch's versions."""

    @property
    def version(self) -> int | None:
        """The label of the last version that this handle has read."""
        return self._last.label

    @operation
    def publish(
        self, value: Any, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Store new weights. Returns their label: `version`, or else one above the last.

        `value` may be an iterator of names and tensors. With ranks, the nth calls of all form one
        version, and return once it can be read.
        """
        limit_time(timeout)
        return self._publisher.publish(value, version_label(version))

    @operation
    def wait_loaded(self, readers: int, *, timeout: float | None = None) -> None:
        """Wait until that many other handles have read this handle's last publication."""
        limit_time(timeout)
        readers = integer("readers", readers)
        if (last := self._publisher.last) is None:
            raise ValueError(f"this handle has not published {self._title}; call publish first")
        wait_loaded(self._client, last.label, last.serial, readers)

    @operation
    def latest(
        self,
        *,
        into: Any = None,
        strict: bool = True,
        min_version: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Item:
        """The newest weights. Waits until there are any, or any labelled `min_version` or higher.

        `into` is a torch module, or arrays, tensors and objects in the published structure. It is
        filled in place and becomes the item's value. If any part does not fit, nothing is changed.
        With `strict=False`, either side may have only some of the other's names. Of large
        weights, only the pieces that `into` needs are downloaded.
        """
        limit_time(timeout)
        wanted = Wanted(version_label(min_version, "min_version"))
        return self._await(wanted, self._loader(into, strict, copy, device))

    @operation
    def poll(
        self,
        *,
        into: Any = None,
        strict: bool = True,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Item | None:
        """Like `latest`, but None at once if nothing is newer than this handle's last read.

        While the only weights are an earlier launch's, it waits for this launch's first.
        """
        limit_time(timeout)
        load = self._loader(into, strict, copy, device)
        item = load(Wanted(only_later=True))
        if item is None and self._awaits_launch:
            return self._await(Wanted(), load)
        return item

    def follow(
        self,
        *,
        into: Any = None,
        strict: bool = True,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Iterator[Item]:
        """Like `latest`, each time that there is a newer version, until the launch ends.

        A slow reader skips versions, but not the last. `timeout` applies to each.
        """
        load = functools.partial(self._loader(into, strict, copy, device), Wanted(only_later=True))
        return until_finished(functools.partial(self._follower.next_version, load, timeout))

    @operation
    def get(
        self,
        version: int,
        *,
        into: Any = None,
        strict: bool = True,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Item:
        """Like `latest`, for the last stored publication with this label. Raises `Gone` if none."""
        limit_time(timeout)
        wanted = Wanted(label=_label(version))
        return self._await(wanted, self._loader(into, strict, copy, device))

    @operation
    def open(
        self,
        version: int | None = None,
        *,
        min_version: int | None = None,
        timeout: float | None = None,
    ) -> OpenVersion:
        """Hold a version, by default the newest, to stream its `tensors()`. Use it in `with`.

        Streaming all the tensors counts as a read, unless the block then raises.
        """
        if version is not None and min_version is not None:
            raise ValueError("give version or min_version, not both")
        wanted = Wanted(version_label(min_version, "min_version"), version_label(version))
        limit_time(timeout)
        client, last = self._client, self._last

        def hold(read: Read) -> OpenVersion:
            def on_read() -> None:
                last.note_taken(read)
                last.note_returned(read)

            def end(error: BaseException | None) -> None:
                if error is not None and error is not CUT_SHORT:  # merely dropping it is no failure
                    last.take_back(read)
                client.upkeep.do_or_defer(read.end)

            return OpenVersion(read, end, on_read, client.upkeep)

        return self._await(wanted, lambda _: self._read(wanted, hold, stays_open=True))

    @operation
    def prefetch(self, *, min_version: int | None = None, timeout: float | None = None) -> int:
        """Bring the newest version to this host, for all its readers. Returns its label.

        It waits as `latest` does, and is no read: `version` and `poll` are as before.
        """
        limit_time(timeout)
        wanted = Wanted(version_label(min_version, "min_version"))
        return self._await(wanted, lambda _: self._read(wanted, lambda read: read.prefetch()))

    @operation
    def versions(self, *, timeout: float | None = None) -> list[int]:
        """The labels that `get` can read, in the order of publication."""
        limit_time(timeout)
        call = functools.partial(self._client.call, scripts.LABELS)
        serials: dict[int, int] = {}
        entries = [b""]
        while entries := call(after=entries[-1]).entries:
            serials.update((int(label), int(at)) for label, at in map(bytes.split, entries))
        return sorted(serials, key=serials.__getitem__)

    @operation
    def retain(self, version: int, *, timeout: float | None = None) -> None:
        """Keep the publication that has this label now, outside `keep`, until it is released."""
        limit_time(timeout)
        label = _label(version)
        if self._client.call(scripts.RETAIN, label=label).status != b"ok":
            raise self._gone(label)
        try:
            self._client.with_seat(lambda seat: self._move_into_redis(seat, label))
        except Lost as error:
            self.release(label)
            raise Gone(f"v{label} of {self._title} is lost: {error}") from None

    @operation
    def release(self, version: int, *, timeout: float | None = None) -> None:
        """Undo `retain`, from any handle. It does nothing if the label is not retained."""
        limit_time(timeout)
        self._client.call(scripts.RELEASE, label=_label(version))

    def _move_into_redis(self, seat: Seat, label: int) -> None:
        """A retained version must outlast the processes of its writer's host."""
        listed = self._client.call_from(seat, scripts.IN_SLOTS, label=label)
        payloads = Payloads.of(seat.member)
        for text in map(bytes.decode, listed.entries):
            if not payloads.move_if_reached(parse_location(text), self._client.scope):
                self._reader.await_move(pack_record(NO_LABELS, text))

    def _gone(self, label: int) -> Exception:
        stored = listing(sorted(labels)) if (labels := self.versions()) else "none"
        return self._client.error(b"gone", label=label, stored=stored)

    def _await(self, wanted: Wanted, attempt: Callable[[Wanted], T | None]) -> T:
        def describe(elapsed: str) -> str:
            stats, least = self._client.inspect().stats, wanted.min_version
            if not stats["produced"]:
                return f"nobody has published {self._title} after {elapsed}"
            if self._awaits_launch:
                return (
                    f"{self._title} are at v{stats['version']} of an earlier launch, and this "
                    f"launch's trainer has published none in {elapsed}. Only the trainer, which "
                    "calls begin(), and get() can read those"
                )
            if not stats["items"]:
                return f"the last version of {self._title} was lost, and none has come in {elapsed}"
            return f"{self._title} are at v{stats['version']} after {elapsed}, not yet at v{least}"

        for _ in rounds(self._reader.data_signal, describe):
            if (result := attempt(wanted)) is not None:
                break
            if wanted.label is not None:
                raise self._gone(wanted.label)
        assert result is not None
        return result

    def _loader(
        self, into: Any, strict: bool, copy: bool, device: Any
    ) -> Callable[[Wanted], Item | None]:
        how = reading(copy and into is None, device)

        def load(read: Read) -> Item:
            if into is None:
                item = read.item(how, Use.KEEP if copy else Use.VIEW)
                self._last.note_taken(read)
            else:
                item = read.filled(
                    how._replace(device=device_for(into, how.device)),
                    functools.partial(self._fill, into, strict, read),
                    may_take_a_part(strict),
                )
            item.version = read.label
            self._last.note_returned(read)
            return item

        def attempt(wanted: Wanted) -> Item | None:
            # Two threads must not fill one target with two versions.
            with self._reading.here.take(self._handover.here.stand_in_for_loop):
                return self._read(wanted, load)

        return attempt

    def _fill(
        self, into: Any, strict: bool, read: Read, value: Any, check: Callable[[], None]
    ) -> Any:
        """`version` changes together with the target."""

        def work() -> Any:
            when_filled = functools.partial(self._last.note_taken, read, into)
            try:
                return fill(into, value, strict, check, when_filled)
            except Torn:
                self._last.note_torn()
                raise

        return self._handover.here.in_callers_thread(work)

    def _read(
        self, wanted: Wanted, use: Callable[[Read], T], *, stays_open: bool = False
    ) -> T | None:
        """What `use` makes of the wanted version, or None if there is none that can be read."""
        self._client.as_reader()
        upkeep = self._client.upkeep
        while True:
            read, result = Read(self._downloader, self._reader, next(self._read_ids)), None
            on_failure(read, read.end, upkeep)
            is_found = read.pin(wanted, self._last.serial if wanted.only_later else 0)
            self._awaits_launch = read.awaits_launch
            if not is_found:
                dismiss(read)
                return None
            try:
                result = use(read)
            except UNREADABLE as error:
                read.note_failure(error)
                if isinstance(error, Lost):
                    log.warning("%s is lost: %s", read.title, error)
            if stays_open:
                return result
            # The target is filled by now, so a failure to unpin must not fail the read.
            upkeep.do_or_defer(read.end)
            dismiss(read)
            if result is not None:
                return result


def _label(version: Any) -> int:
    label = version_label(version)
    return integer("version", version) if label is None else label
