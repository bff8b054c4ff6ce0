"""Giving a buffer the settings that a snapshot was saved with."""

import math
from collections.abc import Mapping
from typing import Any

from rl_transport._base.errors import CodecError, ConfigMismatch
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import log, printable
from rl_transport._run.handle import Handle, client_of
from rl_transport._run.settings import GivenSettings

_PACING = ("samples_per_insert", "slack")


class SavedSettings:
    """A buffer keeps the settings that were named for it, and all of them if it holds data.

    A smaller limit from the snapshot would otherwise evict what the user has already stored.
    """

    def __init__(self, buffer: Handle, saved: Mapping[str, Any], *, is_resumed: bool) -> None:
        self._client = client = client_of(buffer)
        try:
            saved = GivenSettings(client.type.settings, saved).named
        except unless_interrupt(TypeError, ValueError) as error:
            reason = printable(str(error))
            raise CodecError(f"the snapshot's settings cannot be used: {reason}") from None
        found = client.inspect()
        self._own = found.settings
        self._differing = {name: value for name, value in saved.items() if value != self._own[name]}
        self._is_empty, self._is_resumed = not found.stats["items"], is_resumed

    def restore(self) -> None:
        wanted = [name for name in self._differing if name not in _PACING]
        kept = self._offer(wanted) if self._is_empty else wanted
        pacing = [name for name in self._differing if name in _PACING]
        try:
            kept += self._offer(pacing) if self._is_empty or self._is_resumed else pacing
        except ConfigMismatch as error:  # the data is of use without the pacing
            log.warning("%s", error)
        self._warn(kept)

    def has_room_for_snapshot(self) -> bool:
        """Whether `max_bytes` is no less than in the buffer that was saved."""
        own = self._client.inspect().settings["max_bytes"]
        saved = self._differing.get("max_bytes", self._own["max_bytes"])
        return (self._is_empty or self._is_resumed) and (own or math.inf) >= (saved or math.inf)

    def _offer(self, names: list[str]) -> list[str]:
        """Returns those that the server refused, as they were named or shape earlier writes."""
        client, refused = self._client, list[str]()
        while wanted := {name: self._differing[name] for name in names if name not in refused}:
            given = GivenSettings(client.type.settings, wanted)
            reply = client.call(client.type.kind.configure, settings=given.json)
            if reply.status == b"conflict":
                raise ConfigMismatch(
                    f"{client.title} cannot take the snapshot's {_listed(wanted)}: "
                    f"{b' '.join(reply.why).decode()}. Name a value that fits when you open it"
                )
            if reply.status == b"ok":
                break
            refused.append(reply.setting.decode())
        return refused

    def _warn(self, kept: list[str]) -> None:
        if kept:
            log.warning(
                "%s keeps its own %s; the snapshot has %s",
                self._client.title,
                _listed({name: self._own[name] for name in kept}),
                _listed({name: self._differing[name] for name in kept}),
            )


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())
