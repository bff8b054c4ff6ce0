"""What a queue, a table or a replay buffer says when it is full or has ended."""

from collections.abc import Callable

from rl_transport._base.errors import Finished, Full, WorkerFailed
from rl_transport._base.text import amount, printable
from rl_transport._payload.entry import Entry
from rl_transport._payload.writer import Destination
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import Call
from rl_transport._server.script import Reply

_FEW = 128  # as in budget.lua


class Limits:
    def __init__(self, client: ObjectClient, item_limit: str = "max_items") -> None:
        self._client = client
        self._item_limit = item_limit
        self._title, self._noun = client.title, client.type.noun

    def destination(
        self, script: Call, on_reply: Callable[[Reply, list[Entry]], None]
    ) -> Destination:
        """For a write script that takes the `token` under which its caller waits for room."""
        client = self._client

        def check(reply: Reply, taken: list[Entry]) -> None:
            if reply.status != b"ok":
                self._raise_refusal(reply)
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

    def _raise_refusal(self, reply: Reply) -> None:
        if reply.status == b"finished":
            raise Finished(f"{self._title} has finished, and takes no new {self._noun}")
        if reply.status == b"full":
            raise Full(f"{self._title} is full. {self.usage()}")
        if reply.status == b"too_large":
            raise Full(
                f"this write of {amount(reply.size)} is more than {self._title} can ever hold. "
                f"{self.usage()}"
            )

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

    def writers_failed(self, notes: list[bytes]) -> WorkerFailed:
        told = "\n".join(printable(note.decode(errors="replace").rstrip()) for note in notes)
        return WorkerFailed(f"nobody is left to write to {self._title}:\n{told}")

    def never_enough(self, count: int) -> Full:
        return Full(
            f"{self._title} can never hold the {count} {self._noun} that this read waits for. "
            f"{self.usage()}"
        )
