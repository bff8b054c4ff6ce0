"""The public methods that objects with leases have in common."""

from collections.abc import Mapping
from typing import Any

from rl_transport._base.operations import operation
from rl_transport._delivery.consumer import Consumer
from rl_transport._delivery.resume import Checkpoints
from rl_transport._payload.writer import Writer
from rl_transport._run.handle import Handle


class LeasingHandle(Handle):
    """A handle whose reads are leases, and whose named readers can resume exactly."""

    _writer: Writer
    _consumer: Consumer[Any]
    _checkpoints: Checkpoints

    @property
    def rank(self) -> int:
        return self._consumer.ranks.rank

    @property
    def world_size(self) -> int:
        return self._consumer.ranks.world_size

    @property
    def replica_size(self) -> int:
        return self._consumer.ranks.replica_size

    @operation
    def finish(self) -> None:
        """Take no new items any more. Readers get what is left, and then `Finished`."""
        self._writer.flush()
        self._client.call(self._consumer.scripts.finish)

    @operation
    def state_dict(self) -> dict[str, Any]:
        """Plain data for the model's checkpoint: the batches that this reader has acknowledged.

        With ranks, it covers every rank's share of those steps.
        """
        return self._checkpoints.save()

    @operation
    def commit(self, state: Mapping[str, Any] | None = None) -> None:
        """Free what a saved checkpoint covers: `state`, or else the last `state_dict()`."""
        self._checkpoints.commit(state)

    @operation
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Leave exactly the items that a checkpoint has not trained on. Every rank calls this.

        Raises `Gone`, and changes nothing, if a later checkpoint has been committed.
        """
        self._checkpoints.load(state)
