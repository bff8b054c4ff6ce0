"""What a process's exit code and the end of its standard error say about how it ended."""

import re

_MOST_LINES, _MOST_CHARACTERS = 20, 2000
# Colours, and what torch.distributed puts before each line of a traceback.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank\d+\]: ", re.MULTILINE)
_NOT_FATAL = re.compile(r"^Exception (?:ignored|in thread).*\nTraceback.*\n(?:  .*\n)*", re.M)
_RAISED = re.compile(r"^  File .*\n(?:  .*\n)*([\w.]*)", re.MULTILINE)


def how(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"


def is_uncaught_finished(code: int, errors: str) -> bool:
    """Python exits with 1 whatever was raised, so only the traceback can tell."""
    raised = _RAISED.findall(_NOT_FATAL.sub("", _DECORATION.sub("", errors)))
    return bool(code == 1 and raised and re.fullmatch(r"rl_transport\.[\w.]*Finished", raised[-1]))


def last_lines(errors: str) -> str:
    return "\n".join(errors.rstrip().splitlines()[-_MOST_LINES:])[-_MOST_CHARACTERS:]
