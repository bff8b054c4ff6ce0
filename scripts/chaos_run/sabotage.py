"""Takes a safeguard out of the Lua that this process sends, to show that the checker notices."""

from pathlib import Path

import rl_transport
from rl_transport._server.script import Script

EDITS = {
    "repeat-guard": {
        "if last + 0 > serial + 0 then": "if false then",
        "if last == serial then": "if false then",
    },
    "owner-check": {
        "if is_held == 1 then": "if call('HEXISTS', M.LEASES, names[i]) == 1 then",
        "and page.holders[1] == args.holder": "",
        "if #pages == 0 then return {'lost'} end": "if #pages == 0 then return {'ok'} end",
    },
    "late-write-guard": {
        "if span and has_lost(span, kind, number, holder, stage) then": "if false then",
    },
    "launch-guard": {
        "if args.label == '' and args.trains == 0 and serial and": "if false and",
        "if args.trains == 1 and began and began <": "if false and began <",
    },
}


def unmatched(safeguard: str) -> list[str]:
    """The passages to edit that the library does not have."""
    lua = "\n".join(path.read_text() for path in Path(rl_transport.__path__[0]).rglob("*.lua"))
    return [old for old in EDITS[safeguard] if old not in lua]


def take_out(safeguard: str) -> None:
    """Call it before any script has been used."""
    intact = Script.join_files

    def joined(script: Script) -> bytes:
        text = intact(script).decode()
        for old, new in EDITS[safeguard].items():
            text = text.replace(old, new)
        return text.encode()

    Script.join_files = joined  # type: ignore[assignment, method-assign]
