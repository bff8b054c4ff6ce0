"""Which readers can open this writer's GPU memory. They find out by really opening it.

That starts CUDA in a reader, which takes hundreds of MB of the GPU. So a writer that is free to use
another carrier first asks them, with no GPU and no file, whether they have started it already.
"""

import time
from collections.abc import Collection

from rl_transport._base import operations
from rl_transport._base.errors import Timeout
from rl_transport._base.operations import waits_until
from rl_transport._payload import scripts
from rl_transport._run.member import Member
from rl_transport._run.waiting import Signal, rounds
from rl_transport._server.listener import Listener

_ANSWER_SECONDS = 20.0  # a reader may have to import torch and start CUDA first
_SILENT = "it has not answered yet"
NOT_STARTED = "it has not started CUDA"
"""The one answer that a reader may replace later."""


class Reach:
    """The answers about one GPU or, with an empty `uuid`, about having started CUDA."""

    def __init__(self, member: Member, listener: Listener, uuid: str) -> None:
        self._member = member
        self._uuid = uuid
        self._refusals: dict[str, str] = {}
        self._asked_at: dict[str, int] = {}
        """How often `_answered` had rung when each reader's answer was fetched."""
        channel = b"%bmember:%b:answers" % (member.keys.prefix, member.id.encode())
        self._answered = Signal(listener, [channel])

    def known_refusal(self, readers: Collection[str]) -> str:
        found = (self._refusals.get(reader) for reader in readers)
        return next((refusal for refusal in found if refusal and refusal != _SILENT), "")

    def refusal(self, readers: Collection[str], file: str) -> str:
        """Why one of the readers cannot open `file`, or "". Waits for each reader only once."""
        known = self._refusals
        if unsure := list(filter(self._may_have_news, readers)):
            patience = _ANSWER_SECONDS if set(unsure) - known.keys() else 0
            now = time.monotonic()
            try:
                with waits_until(now + min(patience, (operations.deadline() - now) / 2)):
                    for _ in rounds(self._answered, lambda elapsed: _SILENT):
                        if not (unsure := self._ask(unsure, file)):
                            break
            except Timeout:
                known.update(dict.fromkeys(unsure, _SILENT))
        return next(filter(None, map(known.get, readers)), "")

    def _may_have_news(self, reader: str) -> bool:
        answer = self._refusals.get(reader, _SILENT)
        if answer == NOT_STARTED:
            self._answered.subscribe()
            return self._asked_at[reader] != self._answered.rings
        return answer == _SILENT

    def _ask(self, readers: list[str], file: str) -> list[str]:
        """Returns those who have not answered."""
        rings = self._answered.rings
        answers = self._member.call(scripts.ASK_REACH, readers, gpu=self._uuid, file=file).answers
        for reader, answer in zip(readers, answers, strict=True):
            if answer is not None:
                self._asked_at[reader] = rings
                self._refusals[reader] = answer.decode(errors="replace")
        return [reader for reader, answer in zip(readers, answers, strict=True) if answer is None]

    def close(self) -> None:
        self._answered.close()
