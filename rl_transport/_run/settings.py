"""Settings that are stored with an object, so that its processes may start in any order."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_transport._base.arguments import STORED, integer
from rl_transport._run.replies import Configured


class Setting(NamedTuple):
    """One setting of a kind of object. `check` validates a value, and gives its stored form."""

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

    def facts_of(self, reply: Configured) -> dict[str, Callable[[], str]]:
        """For the message, if the server has refused them."""
        return {
            "why": lambda: b" ".join(reply.why).decode(),
            "stored": lambda: f"{reply.setting.decode()}={json.loads(b' '.join(reply.stored))!r}",
            "wanted": lambda: f"{reply.setting.decode()}={self.named[reply.setting.decode()]!r}",
        }


def stored_settings(fields: Mapping[str, str]) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in fields.items() if ":" not in name}
