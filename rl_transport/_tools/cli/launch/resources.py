"""What a job's processes need of this host: its cores, and open files for their output."""

import os
import resource
from collections.abc import Sequence

import click

from rl_transport._base.cores import usable_cores

_POOLS = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")]
_MOST_NUMEXPR_THREADS = 64
_OWN_FILES = 128


def thread_variables(processes: int, command: Sequence[str]) -> dict[str, str]:
    """One process's share of the cores, for each thread pool that the user has not sized."""
    given = {name for name in _POOLS if os.environ.get(name)}
    given.update(name for name in _POOLS for word in command if f"{name}=" in word)
    # The libraries fall back on OpenMP's variable, so setting their own would overrule the user.
    if processes < 2 or "OMP_NUM_THREADS" in given:
        return {}
    share = max(1, usable_cores() // processes)
    sizes = dict.fromkeys(_POOLS, share)
    sizes["NUMEXPR_NUM_THREADS"] = min(share, _MOST_NUMEXPR_THREADS)
    return {name: str(size) for name, size in sizes.items() if name not in given}


def allow_open_files(processes: int) -> tuple[int, int] | None:
    """Make room for two pipes from each process. Returns the earlier limits if it raised them."""
    needed = 2 * processes + _OWN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise click.ClickException(
            f"{processes} processes need {needed} open files, but the hard limit is {hard}. "
            "Raise it (ulimit -Hn), or run fewer on this host"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    return soft, hard
