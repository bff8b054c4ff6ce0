"""The queue of verl's fully asynchronous policy. docs/migration/verl.md lists the differences.

Calls that need not wait run on the caller's event loop, as the host makes four for each sample,
and handing one to a thread takes longer than the call itself.
"""

import asyncio
import collections
import contextlib
import functools
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import rl_transport as rt
from rl_transport._awaiting.calls import on_thread
from rl_transport._base.interrupts import pop_first
from rl_transport.compat._host import patch
from rl_transport.compat._popping import SLICE_SECONDS, InUse
from rl_transport.compat._remote import Remotable, RemoteHandle, local
from rl_transport.compat._site import Installation, Site

__all__ = ["MessageQueue", "MessageQueueClient", "install"]

_NAME = "verl"
_MOST_AT_ONCE = 256
_COUNTS_LAST_SECONDS = 0.01

_installation = Installation()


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
    _installation.max_bytes = max_bytes
    patch(
        "verl.experimental.fully_async_policy.message_queue",
        MessageQueue=MessageQueue,
        MessageQueueClient=MessageQueueClient,
    )


class _Counts(NamedTuple):
    """The queue's statistics as verl counts them, in which what is read ahead still waits."""

    waiting: int
    produced: int
    consumed: int
    dropped: int


class _Channel:
    """One process's end of the queue. It joins the host's many calls into few round trips."""

    def __init__(self, run: rt.Run) -> None:
        self._run = run
        self._in_use = InUse()
        self._given_in_step = 0
        # Each sample, how many were behind it, and its batch if it is that batch's last.
        self._fetched: collections.deque[tuple[Any, int, rt.Batch | None]] = collections.deque()
        self._dropped_before_wait: int | None = None
        self._counts = _Counts(0, 0, 0, 0)
        self._counts_expire = 0.0
        self._puts_since_counted = 0
        self._unsent: collections.deque[tuple[bytes, Future[bool]]] = collections.deque()
        self._sending = threading.Lock()
        self.knows_versions = False
        self.samples = rt.Queue(
            run, _NAME, when_full="drop_oldest", max_attempts=None, groups=["default"]
        )

    @functools.cached_property
    def validations(self) -> rt.Queue:
        return rt.Queue(self._run, f"{_NAME}/validations")

    @functools.cached_property
    def versions(self) -> rt.Weights:
        return rt.Weights(self._run, f"{_NAME}/version", via="redis")

    def put(self, sample: Any, version: int | None) -> bool:
        self.knows_versions |= version is not None
        self._send()
        if sample is None:
            self.samples.finish()
            return True
        return not self._count_puts(1, self.samples.put(sample, version=version))

    async def put_with_others(self, sample: bytes) -> bool:
        """The puts that a loop's tasks make in the same turn share a round trip."""
        outcome: Future[bool] = Future()
        self._unsent.append((sample, outcome))
        try:
            await asyncio.sleep(0)
        finally:
            self._send()
        return outcome.result()

    def _send(self) -> None:
        with self._sending:
            while count := min(len(self._unsent), _MOST_AT_ONCE):
                samples, outcomes = zip(
                    *(self._unsent.popleft() for _ in range(count)), strict=True
                )
                try:
                    dropped = self._count_puts(count, self.samples.put_many(samples))
                except BaseException as error:  # each caller raises it; some may have been stored
                    for outcome in outcomes:
                        outcome.set_exception(error)
                else:
                    for position, outcome in enumerate(outcomes):
                        outcome.set_result(position < count - dropped)

    def _count_puts(self, count: int, dropped: int) -> int:
        self._puts_since_counted += count
        if dropped:
            self._counts_expire = 0.0
        return dropped

    def counts(self) -> _Counts:
        stats, ahead = self.samples.stats(), len(self._fetched)
        self._counts = _Counts(
            stats["depth"] + ahead,
            stats["produced"],
            stats["consumed"] + stats["in_flight"] - ahead,
            stats["dropped_overflow"],
        )
        self._counts_expire, self._puts_since_counted = time.monotonic() + _COUNTS_LAST_SECONDS, 0
        return self._counts

    def recent_counts(self, max_queue_size: int) -> _Counts:
        """While this process is putting, what it has just read, plus its own puts.

        Never an estimate that says full, on which the host would pause for seconds.
        """
        known, puts = self._counts, self._puts_since_counted
        if (
            puts
            and time.monotonic() < self._counts_expire
            and known.waiting + puts < max_queue_size
        ):
            return known._replace(waiting=known.waiting + puts, produced=known.produced + puts)
        return self.counts()

    def begin_get(self, samples_per_step: int) -> int:
        """Returns how many the step still needs. To ask past a step is to have finished it."""
        self._dropped_before_wait, self._counts_expire = None, 0.0
        if self._given_in_step >= samples_per_step:
            self.end_step()
        return min(samples_per_step - self._given_in_step, _MOST_AT_ONCE)

    def end_step(self) -> None:
        self._given_in_step = 0
        self._in_use.acknowledge()

    def take(self, most: int) -> rt.Batch:
        """What is there now. Raises `Finished` at the end."""
        return self.samples.get(most, at_least=0)

    def wait_and_take(self, most: int, max_queue_size: int) -> rt.Batch:
        """Wait a moment for several, as a step cannot start with fewer. May return none."""
        enough = min(most, (max_queue_size + 1) // 2)
        with contextlib.suppress(rt.Timeout, rt.Full):
            return self.samples.get(most, at_least=enough, timeout=SLICE_SECONDS)
        if not (batch := self.take(most)):
            dropped = self.samples.stats()["dropped_overflow"]
            if self._dropped_before_wait not in (None, dropped):
                self._in_use.acknowledge()  # these fill the byte budget, so nothing new gets in
            self._dropped_before_wait = dropped
        return batch

    def keep(self, batch: rt.Batch) -> None:
        for behind, item in zip(reversed(range(len(batch))), batch, strict=True):
            left = behind + (batch.remaining or 0)
            self._fetched.append((item.value, left, None if behind else batch))

    def pop(self) -> tuple[Any, int] | None:
        if (fetched := pop_first(self._fetched)) is None:
            return None
        sample, left, batch = fetched
        self._given_in_step += 1
        if batch is not None:
            self._in_use.add(batch)
        return sample, left

    def last_answer(self) -> tuple[Any, int]:
        """After the end: what another caller has fetched meanwhile, or else the end marker."""
        if (found := self.pop()) is not None:
            return found
        self.end_step()
        return None, 0

    def clear(self) -> None:
        self.end_step()
        self._fetched.clear()
        self._counts_expire = 0.0
        self.samples.clear()


class _Methods:
    """What the queue and its client have in common. It holds no connection, so it pickles."""

    _site: Site
    max_queue_size: int
    _samples_per_step: int
    _staleness_threshold: float | None

    @property
    def _channel(self) -> _Channel:
        return self._site.shared(_Channel)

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
        samples.configure(max_waiting=self.max_queue_size, **_installation.budget)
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
        rt.Queue(queue._site.connect(), _NAME, max_waiting=queue.max_queue_size).close()
        return cls(RemoteHandle(queue))


def _positive(name: str, value: Any) -> int:
    if value is None or int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}")
    return int(value)


def _lookup(config: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
    return default if config is None else config
