"""Settings that are stored with an object, so that its processes may start in any order."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_transport._base.arguments import STORED, integer
from rl_transport._base.errors import ConfigMismatch
from rl_transport._server.script import Reply


class Setting(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    shapes_data: bool = False
    """Whether it freezes at the first write."""


def positive(name: str, value: Any) -> int:
    return integer(name, value, 1)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


class GivenSettings:
    """The settings that one call passes for an object, checked and ready to send."""

    def __init__(
        self, known: Mapping[str, Setting], given: Mapping[str, Any], *, change: bool = False
    ) -> None:
        if unknown := given.keys() - known.keys():
            raise TypeError(f"no setting is called {min(unknown)!r}; there are {', '.join(known)}")
        self.named = {
            name: known[name].check(name, value)
            for name, value in given.items()
            if value is not STORED
        }
        how = "changed" if change else "named"
        self.json = json.dumps(
            [
                {
                    "name": name,
                    "value": json.dumps(self.named.get(name, setting.default), sort_keys=True),
                    "how": how if name in self.named else "default",
                    "shapes_data": setting.shapes_data,
                }
                for name, setting in known.items()
            ]
        )

    def check_reply(self, reply: Reply, owner: str) -> None:
        if reply.status == b"conflict":
            raise ValueError(f"{owner}: {b' '.join(reply.why).decode()}")
        if reply.status not in (b"mismatch", b"frozen"):
            return
        name = reply.setting.decode()
        wanted = f"{name}={self.named[name]!r}"
        advice = (
            "It shapes the stored data, so it cannot change after the first write"
            if reply.status == b"frozen"
            else f"To change it, call configure({wanted}) on a handle that leaves it out"
        )
        raise ConfigMismatch(
            f"{owner} has {name}={json.loads(b' '.join(reply.stored))!r}, not {wanted}. {advice}"
        )


def stored_settings(fields: Mapping[str, str]) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in fields.items() if ":" not in name}
