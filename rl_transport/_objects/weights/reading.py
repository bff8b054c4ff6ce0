"""One read: pinning a version, loading it, and telling the server how that went."""

import functools
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

from rl_transport._base.errors import CodecError, Damaged, Gone, TransportError
from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.assembling import Assembler, Use, named_parts, own_copy
from rl_transport._objects.weights.downloading import Download, Downloader
from rl_transport._objects.weights.fill import Misfit
from rl_transport._payload.reader import Lost, Reader, Reading, drop_reason, unreadable
from rl_transport._values.items import Item

UNREADABLE = (Gone, Lost, Damaged)
"""What is raised if a version cannot be had by any reader."""

Fill: TypeAlias = Callable[[Any, Callable[[], None]], Any]
"""Fills a target from a value. It calls its second argument before it changes anything."""


class _PiecesLacking(Exception):
    """A fill needs more pieces than it has been given."""


def _check_downloaded(lacking: set[int]) -> None:
    if lacking:
        raise _PiecesLacking


class Wanted(NamedTuple):
    """Which version a read is for. Without a label, it is the newest."""

    min_version: int | None = None
    label: int | None = None
    only_later: bool = False
    """Whether it must be newer than the handle's last read."""


def _pieces_of(field: m.Field) -> set[int]:
    return {box.piece for leaf in field.leaves for box in leaf.boxes}


class Read:
    """One read of one version, from its pin to its end.

    It refers to no handle, so that it can still be ended when that has been collected.
    """

    def __init__(self, downloader: Downloader, reader: Reader, number: int) -> None:
        self.serial = self.label = self.ordinal = 0
        self._downloader, self._reader, self.number = downloader, reader, number
        self._client = downloader.client
        self._drop_reason: str | None = None
        self._fields: list[m.Field] = []
        self._downloads: list[Download] = []

    def pin(self, wanted: Wanted, after: int) -> bool:
        """Returns whether there is such a version."""
        self._pinned = reply = self._client.call(
            scripts.PIN,
            read=self.number,
            after=after,
            min_version=wanted.min_version,
            label=wanted.label,
            trains=self._client.membership.standing.is_trainer or "rank" in self._client.fields,
        )
        self.awaits_launch = reply.status == b"earlier"
        self.is_by_label = wanted.label is not None
        if is_found := reply.status == b"ok":
            self.serial, self.label, self.ordinal = reply.serial, reply.label, reply.ordinal
        return is_found

    @property
    def title(self) -> str:
        return self._reader.name_of(self.label)

    def item(self, how: Reading, use: Use) -> Item:
        if not self._pinned.in_pieces:
            (item,) = self._reader.load([self.label], [self._pinned.record], how)
            if not isinstance(item, Item):
                raise item
            return item
        download = self.download(may_be_private=True, trusts_slots=use is Use.VIEW)
        assembler = Assembler(download, use, how.device, self._client.membership.allow_pickle)
        return self._item_of(self._value(assembler), download)

    def filled(self, how: Reading, fill: Fill, may_take_a_part: bool) -> Item:
        """The item whose value is what `fill` returns.

        Only a fill knows which names and shards its target takes. So it is first tried without
        the pieces, stops before its first change, and is tried again with those that it asked for.
        """
        if not (may_take_a_part and self._pinned.in_pieces):
            item = self.item(how, Use.FILL)
            item.value = fill(item.value, lambda: None)
            return item
        download, allow_pickle = self._begin_download(), self._client.membership.allow_pickle
        # Nothing can stand in for the tensors inside an object, since its own code is given them.
        wanted = set().union(*(_pieces_of(each) for each in self._fields if each.form != m.LEAF))
        while True:
            download.bring(wanted, may_be_private=True)
            assembler = Assembler(download, Use.FILL, how.device, allow_pickle)
            check = functools.partial(_check_downloaded, assembler.lacking)
            try:
                value = fill(self._value(assembler), check)
                break
            except _PiecesLacking:
                wanted = assembler.lacking
            except Misfit:
                if not assembler.lacking:
                    raise
                wanted = download.absent  # The fault may lie with a stand-in.
        download.let_go_of_bases(also_private=True)
        return self._item_of(value, download)

    def _value(self, assembler: Assembler) -> Any:
        return self._decoded(functools.partial(assembler.value, self._fields))

    def _item_of(self, value: Any, download: Download) -> Item:
        item = Item(value, self.label, None, None, None, 1)
        item.via = download.via
        return item

    def prefetch(self) -> int:
        if self._pinned.in_pieces:
            self.download(may_be_private=False)
        return self.label

    def download(self, *, may_be_private: bool, trusts_slots: bool = False) -> Download:
        download = self._begin_download(trusts_slots)
        download.bring(download.absent, may_be_private=may_be_private)
        download.let_go_of_bases(also_private=may_be_private)
        return download

    def _begin_download(self, trusts_slots: bool = False) -> Download:
        data = self._downloader.load(self._pinned.record, Reading())
        manifest = m.manifest_from(m.unpack(data))
        self._fields, retained = manifest.fields, set(map(int, self._pinned.retained))
        self._downloads.append(
            download := Download(self._downloader, self.serial, manifest, retained)
        )
        download.trusts_slots, download.is_by_label = trusts_slots, self.is_by_label
        download.begin()
        return download

    def tensors(self, how: Reading) -> Iterator[tuple[str, Any]]:
        if not self._pinned.in_pieces:
            yield from named_parts((), self.item(how, Use.KEEP).value)
            return
        download = self.download(may_be_private=False)
        needs = list(map(_pieces_of, self._fields))
        last_use = {piece: at for at, pieces in enumerate(needs) for piece in pieces}
        copying, viewing = (
            Assembler(download, use, how.device, self._client.membership.allow_pickle)
            for use in (Use.STREAM, Use.VIEW)
        )
        for at, (field, pieces) in enumerate(zip(self._fields, needs, strict=True)):
            for piece in pieces - download.pieces.keys():
                download.bring_alone(piece)
            if field.form != m.DICT:
                # A field with many tensors, such as a TensorDict, is copied one tensor at a time.
                assembler = copying if how.copy and field.form == m.LEAF else viewing
                keys = self._decoded(functools.partial(assembler.keys, field))
                parts = named_parts(keys, self._decoded(functools.partial(assembler.field, field)))
                yield from starmap(own_copy, parts) if how.copy and field.form != m.LEAF else parts
            # A private piece that is all this field's is not kept for a tied tensor far ahead.
            is_large = sum(leaf.size for leaf in field.leaves) > 16 * 2**20
            for piece in pieces:
                if last_use[piece] == at or (is_large and piece in download.private):
                    download.pieces.pop(piece, None)

    def _decoded(self, decode: Any) -> Any:
        try:
            return decode()
        except Damaged:
            raise
        except CodecError as fault:
            raise unreadable(self.title, fault) from fault.__cause__

    def note_failure(self, error: TransportError) -> None:
        """Has the version dropped if no reader can ever read it. Raises if it is damaged."""
        self._drop_reason = drop_reason(error)
        if isinstance(error, Damaged):
            raise CodecError(f"cannot read {self.title}: {error}") from error.__cause__

    def end(self) -> None:
        """Safe to repeat."""
        on_host = None
        for download in self._downloads:
            download.close()
            on_host = " ".join(map(str, [0, *sorted(download.on_host)[-100:]]))
        call, fields = self._client.call, self._client.fields
        with self._client.briefly():
            if self._drop_reason:
                call(scripts.DROP, serial=self.serial, outcome=self._drop_reason)
            has, ordinal = fields.get("version"), fields.get("ordinal")
            call(scripts.UNPIN, read=self.number, has=has, ordinal=ordinal, on_host=on_host)
