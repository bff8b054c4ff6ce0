"""Keeping passwords out of the process list, where every user of the machine can read them."""

import ctypes
import re
import sys
from pathlib import Path

# A login ends with @, and options may hold one too. A password may contain anything, so all that
# follows the scheme is hidden, up to the end of the argument.
_AFTER_SCHEME = re.compile(rb"(?<=://)[^\0]*[@?][^\0]*")
_ARGUMENTS = slice(45, 47)  # arg_start and arg_end in /proc/self/stat, after the program's name


def hide_passwords() -> None:
    """Overwrite them in the memory that the kernel shows. `sys.argv` is a copy, and keeps them."""
    if sys.platform == "linux" and _AFTER_SCHEME.search(" ".join(sys.argv).encode(errors="ignore")):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS])
        for found in _AFTER_SCHEME.finditer(ctypes.string_at(start, end - start)):
            ctypes.memset(start + found.start(), ord("*"), len(found[0]))
