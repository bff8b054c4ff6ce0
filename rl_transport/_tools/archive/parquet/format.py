"""How every Parquet archive is written and read, and what a snapshot says about itself."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._base.errors import CodecError, TransportError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import printable, shown
from rl_transport._tools.archive.files import replacing
from rl_transport._tools.archive.parquet.batches import File
from rl_transport._tools.archive.rows import FORMAT, Fingerprint, Origin, Owner

_KEY = b"rl_transport"


def files_in(folder: Path) -> list[Path]:
    """In order. As in other tools, a name that starts with "." or "_" is no part of the data."""
    return sorted(folder.glob("[!._]*.parquet"))


def writer_of(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    # Hashing and comparing large bytes would take longer than compressing them.
    small = [field.name for field in schema if field.type != pa.binary()]
    return pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=small,
        write_statistics=small,
        write_page_checksum=True,
    )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[File]:
    """Whatever pyarrow finds wrong with the file, in the block too, becomes a `CodecError`."""
    with path.open("rb") as file:
        try:
            yield File(file)
        except TransportError:  # a `Timeout` is an `OSError` too, but says nothing about the file
            raise
        except unless_interrupt(pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # the disk is at fault, and not the file's content
                raise
            reason = printable(str(error).strip())
            raise CodecError(f"{shown(str(path))} cannot be read as Parquet: {reason}") from None


def metadata_of(origin: Origin, settings: Mapping[str, Any], **more: Any) -> dict[bytes, str]:
    return {_KEY: json.dumps({"format": FORMAT, **origin._asdict(), "settings": settings, **more})}


def header_of(file: pq.ParquetFile, title: str) -> dict[str, Any]:
    """What `metadata_of` was given. It is empty if the file is no snapshot."""
    text = (file.schema_arrow.metadata or {}).get(_KEY)
    if text is None:
        return {}
    try:
        header = json.loads(text)
    except unless_interrupt(ValueError):
        header = None
    if not isinstance(header, dict) or not isinstance(header.get("settings"), dict):
        raise CodecError(f"{title} is damaged: its description of the snapshot cannot be read")
    if (found := header.get("format")) != FORMAT:
        raise CodecError(f"{title} has archive format {found!r}; this version reads {FORMAT}")
    return header


def fingerprint_of(file: File, header: Mapping[str, Any]) -> str:
    if header.get("kind") == "trajectories":
        # An older snapshot has none, but its footer has each column's sizes and extremes.
        return str(header.get("fingerprint") or Fingerprint([header, file.metadata.to_dict()]))
    batches = file.batches(["_id"]) if "_id" in file.schema_arrow.names else ()
    return str(Fingerprint(each for batch in batches for each in batch["_id"].to_pylist()))


@contextlib.contextmanager
def replacing_snapshot(
    path: Path, origin: Origin, loaded: Mapping[Owner, str]
) -> Iterator[IO[bytes]]:
    """A file holds one snapshot, so it must be of the same buffer, or one that was `loaded`."""
    title = shown(str(path))
    if path.is_dir():
        raise ValueError(f"{title} is a folder, but a snapshot is one file. Name another")
    with replacing(path.resolve(), title) as draft:
        if path.exists() and path.stat().st_size:
            with opened(path) as file:
                header = header_of(file, title)
                owner = Owner.of(header, origin.kind)
                is_own = owner == (origin.run, origin.name) or (
                    owner is not None
                    and owner in loaded
                    and fingerprint_of(file, header) == loaded[owner]
                )
            if not is_own:
                held = "is no snapshot"
                if header:
                    held = f"holds buffer {header.get('name')!r} of run {header.get('run')!r}"
                raise CodecError(
                    f"{title} {held}, so it was not replaced. Name another file, or remove that one"
                )
        yield draft
