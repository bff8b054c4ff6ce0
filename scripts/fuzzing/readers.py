"""Fuzzes the frame and record readers.

A finding is an input that raises anything but CodecError, crashes the process, or takes far more
time or memory than its size explains. The corpus and the findings are kept in .tools/fuzz.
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
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rl_transport"], enable_loader_override=False):
    from rl_transport import CodecError
    from rl_transport._codec import decode, decoder
    from rl_transport._codec import frame as layout
    from rl_transport._payload.record import Location, unpack_record

from scripts.fuzzing import inputs

DIRECTORY = Path(".tools/fuzz")
MAX_INPUT = 4096
MAX_BODY = 2 * 2**20  # enough to reach what the reader does only for frames of over 1 MiB
MAX_CPU_SECONDS = 0.5
MAX_MEMORY = 8 * 2**20
SEEDS = inputs.seeds()


def frame_around(header: bytes) -> bytearray:
    """A frame of the size that the header describes, which chance would seldom hit."""
    head = layout.PREFIX.pack(layout.MAGIC, layout.FORMAT, len(header)) + header
    head += bytes(-len(head) % layout.SECTION_ALIGNMENT)
    size = 0
    with contextlib.suppress(Exception):  # decode will meet the same error, and must translate it
        size = decoder._cached_plan(header).size
    return bytearray(head.ljust(size if size <= MAX_BODY else 0, b"\xff"))


def read(kind: int, data: bytes) -> None:
    if kind == inputs.RECORD:
        place = unpack_record(data)[-1]
        if isinstance(place, Location):
            assert set(place.file) <= set("0123456789abcdef-"), "a record names a foreign file"
            assert place.stamp >= 0
            return
        data = place
    frame = frame_around(data) if kind == inputs.HEADER else bytearray(data)
    decode(frame)
    decode(frame, shared=True)


def check(data: bytes) -> None:
    if not data:
        return
    tracemalloc.reset_peak()
    before, start = tracemalloc.get_traced_memory()[0], time.process_time()
    with contextlib.suppress(CodecError):
        read(data[0] % 3, data[1:])
    seconds, memory = time.process_time() - start, tracemalloc.get_traced_memory()[1] - before
    assert seconds < MAX_CPU_SECONDS, f"{len(data)} bytes took {seconds:.1f} s"
    assert memory < MAX_MEMORY, f"{len(data)} bytes took {memory:,} bytes of memory"


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    choose = random.Random(seed)
    if data[:1] == bytes([inputs.HEADER]) and choose.random() < 0.6:
        donor = choose.choice([data, *(other for other in SEEDS if other[0] == inputs.HEADER)])
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            return (data[:1] + inputs.mutate_header(data[1:], donor[1:], choose))[:max_size]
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
