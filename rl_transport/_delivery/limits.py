"""What an object with limits says when it is full or has ended."""

from collections.abc import Callable
from typing import Any

from rl_transport._base.text import amount, printable
from rl_transport._payload.destination import Destination
from rl_transport._run.client import ObjectClient
from rl_transport._run.replies import Written
from rl_transport._server.script import Script

_FEW = 128  # as in budget.lua


class Limits:
    """Words an object's errors about room. `item_limit` names its setting for the most items."""

    def __init__(self, client: ObjectClient, item_limit: str = "max_items") -> None:
        self._client = client
        self._item_limit = item_limit
        self._title, self._noun = client.title, client.type.noun

    def destination(
        self, script: Script[Any], on_reply: Callable[[Any, list[Any]], None], **facts: Any
    ) -> Destination:
        """For a write script that takes the `token` under which its caller waits for room."""
        client = self._client

        def check(reply: Written, taken: list[Any]) -> None:
            if reply.status != b"ok":
                so = f", and takes no new {self._noun}"
                client.check(
                    reply,
                    so=so,
                    lack="is full",
                    usage=self.usage,
                    size=lambda: amount(reply.size),
                    **facts,
                )
            on_reply(reply, taken)

        return Destination(
            script,
            arguments=lambda seat, first: {"token": client.token},
            on_reply=check,
            room_topics=lambda: ("room", f"room:{client.token}"),
            waits_in_line=True,
            describe_wait=lambda entry, elapsed: (
                f"{self._title} has had no room for {elapsed}. {self.usage()}"
            ),
        )

    def facts_of_read(self, needed: object, failures: Callable[[], list[bytes]]) -> dict[str, Any]:
        """For the error of a read that waits for `needed` items. `failures` are the writers'."""
        return {
            "usage": self.usage,
            "lack": f"can never hold the {needed} {self._noun} that this read waits for",
            "failures": lambda: "\n".join(
                printable(note.decode(errors="replace").rstrip()) for note in failures()
            ),
        }

    def usage(self) -> str:
        found = self._client.inspect()
        stats, most = found.stats, found.settings[self._item_limit]
        most_bytes = found.settings["max_bytes"]
        usage = (
            f"It holds {stats['items']}{f' of at most {most}' if most else ''} {self._noun} and "
            f"{amount(stats['bytes'])}{f' of {amount(most_bytes)}' if most_bytes else ''}"
        )
        if most_bytes and stats["items"] > _FEW:
            usage += ", without their bookkeeping, which counts too"
        if stats.get("in_flight"):
            usage += f"; {stats['in_flight']} are with readers and not acknowledged"
        if stats.get("kept_bytes"):
            usage += f"; {amount(stats['kept_bytes'])} are trained on and wait for commit()"
        return usage
