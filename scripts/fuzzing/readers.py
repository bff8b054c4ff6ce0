"""Fuzzes the frame and record readers.

A finding is an input that raises anything but CodecError, crashes the process, or takes far more
time or memory than its size explains. So is a frame that one reader decodes and another calls
damaged. The corpus and the findings are kept in .tools/fuzz.
"""

import argparse
import contextlib
import gc
import hashlib
import random
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rl_transport"], enable_loader_override=False):
    from rl_transport import CodecError
    from rl_transport._base.errors import Damaged
    from rl_transport._payload.record import Location, unpack_record
    from rl_transport._tools.archive.outline import outline
    from rl_transport._tools.observe.structure import header_of, structure
    from rl_transport._values.codec import decode, format_1, loads
    from rl_transport._values.codec import frame as layout
    from rl_transport._values.codec.sketch import Sketch

from scripts.fuzzing import inputs

DIRECTORY = Path(".tools/fuzz")
MAX_INPUT = 4096
MAX_BODY = 2 * 2**20  # enough to reach what the reader does only for frames of over 1 MiB
MAX_CPU_SECONDS = 2.5  # for all five readers
MAX_MEMORY = 24 * 2**20  # `loads` may unpack a short header twice
SEEDS = inputs.seeds()
READERS: list[Callable[[bytes], object]] = [
    lambda frame: decode(bytearray(frame)),
    lambda frame: decode(bytearray(frame), shared=True),
    loads,
    outline,
    lambda frame: structure(header_of(frame)),
]


def frame_around(kind: int, header: bytes) -> bytes:
    """A frame of the size that the header describes, which chance would seldom hit."""
    end = len(header) + (format_1.PREFIX if kind == inputs.HEADER_1 else layout.PREFIX).size
    sizer = Sketch(None)
    sizer.end = start = end + -end % layout.SECTION_ALIGNMENT
    sizer.host_size = MAX_BODY
    with contextlib.suppress(Exception):  # the readers meet the same error, and must translate it
        if kind == inputs.HEADER_1:
            format_1.value_of(format_1.tree_of(header), sizer)
        else:
            sizer.value(header, layout.HAS_TAGS)
    size = sizer.host_size = min(sizer.end, MAX_BODY)
    if kind == inputs.HEADER_1:
        prefix = format_1.PREFIX.pack(layout.MAGIC, 1, len(header))
    else:
        size = sizer.host_size = end if size == start and len(header) % 4 else size
        flags = layout.HAS_TAGS * (b"\xd4\xc0" in header) | layout.HAS_GPU_BUFFERS * bool(
            sizer.gpu_end
        )
        prefix = layout.PREFIX.pack(layout.MAGIC, 2, len(header), flags, size)
    if 0 < sizer.gpu_end <= MAX_BODY:
        size = sizer.gpu_start + sizer.gpu_end
    return (prefix + header).ljust(size, b"\xff")


def read(kind: int, data: bytes) -> None:
    if kind == inputs.RECORD:
        place = unpack_record(data)[-1]
        if isinstance(place, Location):
            assert set(place.file) <= set("0123456789abcdef-"), "a record names a foreign file"
            assert place.stamp >= 0
            return
        data = place
    frame = frame_around(kind, data) if kind >= inputs.HEADER_1 else data
    errors: list[type | None] = []
    for reader in READERS:
        try:
            reader(frame)
            errors.append(None)
        except CodecError as error:
            errors.append(type(error))
    assert not (None in errors[:3] and Damaged in errors), f"the readers disagree: {errors}"


def check(data: bytes) -> None:
    if not data:
        return
    tracemalloc.reset_peak()
    before, start = tracemalloc.get_traced_memory()[0], time.process_time()
    with contextlib.suppress(CodecError):
        read(data[0] % 4, data[1:])
    seconds, memory = time.process_time() - start, tracemalloc.get_traced_memory()[1] - before
    assert seconds < MAX_CPU_SECONDS, f"{len(data)} bytes took {seconds:.1f} s"
    assert memory < MAX_MEMORY, f"{len(data)} bytes took {memory:,} bytes of memory"


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    choose = random.Random(seed)
    if data and (kind := data[0] % 4) >= inputs.HEADER_1 and choose.random() < 0.6:
        donor = choose.choice([data, *(other for other in SEEDS if other[0] == kind)])
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            return (data[:1] + inputs.mutate_header(kind, data[1:], donor[1:], choose))[:max_size]
    return atheris.Mutate(data, max_size)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="how long to run (default 600)")
    parser.add_argument("files", nargs="*", help="saved inputs to replay instead")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    corpus = DIRECTORY / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in SEEDS:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    flags = [
        f"-max_total_time={options.seconds}",
        f"-max_len={MAX_INPUT}",
        f"-artifact_prefix={DIRECTORY}/",
        "-len_control=20",
        "-timeout=60",
        "-print_final_stats=1",
    ]
    warnings.simplefilter("ignore")
    gc.freeze()  # or a collection of all that torch has loaded looks like a slow input
    tracemalloc.start()
    targets = options.files or [str(corpus)]
    atheris.Setup([sys.argv[0], *flags, *targets], check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
