"""The queue of verl's fully asynchronous policy. docs/migration/verl.md lists the differences.

Calls that need not wait run on the caller's event loop, as the host makes four for each sample,
and handing one to a thread takes longer than the call itself.
"""

import functools
from typing import Any

import rl_transport as rt
from rl_transport._awaiting.blocking import on_thread
from rl_transport.compat._host import patch
from rl_transport.compat._popping import shared
from rl_transport.compat._remote import Remotable, RemoteHandle, local
from rl_transport.compat._site import Installation, Site
from rl_transport.compat._verl_channel import NAME, Channel

__all__ = ["MessageQueue", "MessageQueueClient", "install"]


_installation = Installation()
_budget: dict[str, Any] = {}


def install(
    url: str | None = None,
    run: str | None = None,
    allow_pickle: bool = False,
    *,
    max_bytes: int | str | None = None,
    heartbeat_timeout: float = 30.0,
) -> None:
    """Make verl use these classes. Call it in the process that constructs the queue.

    `max_bytes` (2 GiB unless stored otherwise) bounds the samples that wait or are in use.
    """
    _installation.site = Site(url, run, allow_pickle, heartbeat_timeout)
    _budget.clear()
    if max_bytes is not None:
        _budget["max_bytes"] = max_bytes
    patch(
        "verl.experimental.fully_async_policy.message_queue",
        MessageQueue=MessageQueue,
        MessageQueueClient=MessageQueueClient,
    )


class _Methods:
    """What the queue and its client have in common. It holds no connection, so it pickles."""

    _site: Site
    max_queue_size: int
    _samples_per_step: int
    _staleness_threshold: float | None

    @property
    def _channel(self) -> Channel:
        return shared(Channel, self._site.connect())

    async def put_sample(self, sample: Any, param_version: int | None = None) -> bool:
        """Append a sample, or end the stream with None. False means that a sample was dropped."""
        if type(sample) is bytes and param_version is None:
            return await self._channel.put_with_others(sample)
        return self._channel.put(sample, param_version)

    def put_sample_sync(self, sample: Any, param_version: int | None = None) -> bool:
        return self._channel.put(sample, param_version)

    async def get_sample(self) -> tuple[Any, int]:
        """The oldest sample and how many are left, or `(None, 0)` once the stream has ended."""
        channel = self._channel
        wanted = channel.begin_get(self._samples_per_step)
        wait = functools.partial(channel.wait_and_take, wanted, self.max_queue_size)
        try:
            while (found := channel.pop()) is None:
                channel.keep(channel.take(wanted) or await on_thread(wait, rt.Batch.release))
        except rt.Finished:
            return channel.last_answer()
        return found

    def get_sample_sync(self) -> tuple[Any, int]:
        channel = self._channel
        wanted = channel.begin_get(self._samples_per_step)
        wait = functools.partial(channel.wait_and_take, wanted, self.max_queue_size)
        try:
            while (found := channel.pop()) is None:
                channel.keep(channel.take(wanted) or wait())
        except rt.Finished:
            return channel.last_answer()
        return found

    async def get_queue_size(self) -> int:
        return self.get_queue_size_sync()

    def get_queue_size_sync(self) -> int:
        return self._channel.counts().waiting

    async def get_statistics(self) -> dict[str, Any]:
        return self.get_statistics_sync()

    def get_statistics_sync(self) -> dict[str, Any]:
        channel = self._channel
        counts = channel.recent_counts(self.max_queue_size)
        statistics: dict[str, Any] = {
            "queue_size": counts.waiting,
            "total_produced": counts.produced,
            "total_consumed": counts.consumed,
            "dropped_samples": counts.dropped,
            "max_queue_size": self.max_queue_size,
        }
        if channel.knows_versions:  # only older hosts do, so the others are spared a round trip
            channel.versions.poll()
            statistics["current_param_version"] = channel.versions.version or 0
            statistics["staleness_threshold"] = self._staleness_threshold
        return statistics

    async def update_param_version(self, version: int) -> None:
        self.update_param_version_sync(version)

    def update_param_version_sync(self, version: int) -> None:
        self._channel.versions.publish(None, version=version)
        self._channel.knows_versions = True

    async def clear_queue(self) -> None:
        """Drop the samples, and open the stream again if it has ended."""
        self._channel.clear()

    async def shutdown(self) -> None:
        """End the stream. What is queued can still be read."""
        self._channel.put(None, None)

    async def get_memory_usage(self) -> dict[str, Any]:
        """The bytes are counted exactly, and include the samples that are in use."""
        stats = self._channel.samples.stats()
        return {
            "queue_samples": stats["depth"],
            "estimated_memory_bytes": stats["bytes"],
            "estimated_memory_mb": stats["bytes"] / 2**20,
        }

    async def put_validate(self, data: Any) -> None:
        await on_thread(lambda: self._channel.validations.put(data))

    async def get_validate(self) -> Any:
        return self.get_validate_sync()

    def get_validate_sync(self) -> Any:
        try:
            with self._channel.validations.get(at_least=0) as batch:
                return batch[0].value if batch else None
        except rt.WorkerFailed:
            return None


class MessageQueue(_Methods, Remotable):
    """The queue of the installed run. Samples that an earlier launch left there are kept."""

    def __init__(self, config: Any, max_queue_size: int = 1000) -> None:
        self._site = _installation.current()
        self.max_queue_size = _positive("max_queue_size", max_queue_size)
        self._samples_per_step = _positive(
            "ppo_mini_batch_size * require_batches",
            _lookup(config, "actor_rollout_ref.actor.ppo_mini_batch_size", 1)
            * _lookup(config, "async_training.require_batches", 1),
        )
        self._staleness_threshold = _lookup(config, "async_training.staleness_threshold", None)
        samples = self._channel.samples
        samples.configure(max_waiting=self.max_queue_size, **_budget)
        if samples.stats()["finished"]:  # or this launch's trainer would stop at once
            self._channel.clear()


class MessageQueueClient(_Methods):
    """Usable from any process and event loop that it is handed to."""

    def __init__(self, queue_actor: Any) -> None:
        queue = local(queue_actor)
        if not isinstance(queue, MessageQueue):
            raise TypeError(
                f"queue_actor must be this module's MessageQueue, not a {type(queue).__name__}; "
                "call install() before the queue is constructed"
            )
        vars(self).update(vars(queue))
        self.queue_actor = queue_actor

    @classmethod
    def connect(
        cls,
        url: str | None = None,
        run: str | None = None,
        max_queue_size: int = 1000,
        *,
        samples_per_step: int = 1,
        allow_pickle: bool = False,
        heartbeat_timeout: float = 30.0,
    ) -> "MessageQueueClient":
        """A client of that run's queue, without Ray or `install`.

        A consumer that crashes gives back the samples of its last step, of `samples_per_step`.
        """
        queue = object.__new__(MessageQueue)  # its constructor would begin a new launch
        queue._site = Site(url, run, allow_pickle, heartbeat_timeout)
        queue.max_queue_size = _positive("max_queue_size", max_queue_size)
        queue._samples_per_step = _positive("samples_per_step", samples_per_step)
        queue._staleness_threshold = None
        rt.Queue(queue._site.connect(), NAME, max_waiting=queue.max_queue_size).close()
        return cls(RemoteHandle(queue))


def _positive(name: str, value: Any) -> int:
    if value is None or int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}")
    return int(value)


def _lookup(config: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
    return default if config is None else config
