"""The manager and the client of the "tq" strategy."""

import dataclasses
import functools
import logging
import math
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import rl_transport as rt
from rl_transport.compat._remote import Remotable, RemoteHandle, local
from rl_transport.compat._site import Site
from rl_transport.compat.mindspeed import _metrics, _picking
from rl_transport.compat.mindspeed._batches import Cells, to_cells, to_padded, with_fillers
from rl_transport.compat.mindspeed._board import Board, installation, open_table, timed_out
from rl_transport.compat.mindspeed._claims import PATIENCE, Claims, put_indexes
from rl_transport.compat.mindspeed._layout import Layout, View, names, whole_number
from rl_transport.compat.mindspeed._names import RESPONSES, TRAIN

MANAGER = "TransferQueueManager"
DEFAULT = "default_topic"
_BUILT_IN_TIMERS = ("put", "get", "put_prompt", "dispatch")

_Tallies = dict[str, tuple[float, int]]
"""For each timer its seconds, and how many additions they came in."""

_log = logging.getLogger(__name__)


class _Handles:
    """This process's tables of one directory, and its own totals of the timers."""

    def __init__(self, run: rt.Run, name: str) -> None:
        self.topics = open_table(run, f"manager/{name}/topics")
        # Each process logs its own running totals, so nobody has to read in order to add.
        self.timers = open_table(run, f"manager/{name}/timers")
        self.token = uuid.uuid4().hex
        self.totals: _Tallies = {}
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Directory:
    """What a manager's clients share apart from rows: the topics' names, and the timers."""

    site: Site
    name: str

    def exists(self) -> bool:
        return "started" in self._open().topics.metrics()

    def boards(self) -> dict[str, Board]:
        return {
            key.removeprefix("topic "): Board(self.site, name)
            for key, name in self._open().topics.metrics().items()
            if key.startswith("topic ") and name is not None
        }

    def enter(self, topic: str, board: Board | None) -> None:
        self._open().topics.log(f"topic {topic}", board and board.name)

    def reset(self) -> None:
        boards, topics = self.boards(), self._open().topics
        topics.log("started", True)
        for topic, board in boards.items():
            self.enter(topic, None)
            board.delete()
        self.zero_timers(forget=True)

    def add_time(self, name: str, seconds: float) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a timer's name must be a string that is not empty, not {name!r}")
        if not math.isfinite(seconds):
            raise ValueError(f"seconds must be a finite number, not {seconds}")
        handles = self._open()
        with handles.lock:
            total, additions = handles.totals.get(name, (0.0, 0))
            handles.totals[name] = (total + seconds, additions + 1)
            handles.timers.log(f"{handles.token} {name}", handles.totals[name])

    def timings(self) -> dict[str, float]:
        totals, zeros = self._timers()
        found = dict.fromkeys(_BUILT_IN_TIMERS, 0.0)
        for name, (total, additions) in totals.items():
            zero, forgotten = zeros.get(name, (0.0, 0))
            if additions > forgotten:
                found[name] = round(total - zero, 6)
        return found

    def zero_timers(self, *, forget: bool) -> None:
        """A forgotten timer is left out until somebody adds to it."""
        totals, zeros = self._timers()
        for name, (total, additions) in totals.items():
            forgotten = additions if forget else zeros.get(name, (0.0, 0))[1]
            self._open().timers.log(f"zero {name}", (total, forgotten))

    def _timers(self) -> tuple[_Tallies, _Tallies]:
        """Over all processes: now, and when each timer was last set to zero."""
        totals: _Tallies = {}
        zeros: _Tallies = {}
        for key, (seconds, additions) in self._open().timers.metrics().items():
            owner, _, name = key.partition(" ")
            tallies = zeros if owner == "zero" else totals
            before = tallies.get(name, (0.0, 0))
            tallies[name] = (before[0] + seconds, before[1] + additions)
        return totals, zeros

    def _open(self) -> _Handles:
        return self.site.shared(_Handles, self.name)


class TransferQueueManager(Remotable):
    """Starts a queue without topics, in place of any of its name. There are no shards or ports."""

    def __init__(
        self, nums_tq_data: int = 1, base_port: int | None = None, *, name: str = MANAGER
    ) -> None:
        whole_number("nums_tq_data", nums_tq_data, 1)
        self._directory = Directory(installation.current(), name)
        self._directory.reset()

    @classmethod
    def options(cls, name: str = MANAGER, **ignored: Any) -> Any:
        def remote(*arguments: Any, **keywords: Any) -> RemoteHandle:
            return cls.remote(*arguments, name=name, **keywords)

        return SimpleNamespace(remote=remote)

    def init_ready(self) -> bool:
        return True

    def reset_all(self) -> None:
        self._directory.reset()

    shutdown = reset_all


def get_transfer_queue_client(name: str | None = MANAGER) -> "TransferQueueClient":
    directory = Directory(installation.current(), name or MANAGER)
    if not directory.exists():
        raise ValueError(f"run {directory.site.run!r} has no manager called {directory.name!r}")
    return TransferQueueClient(SimpleNamespace(_directory=directory))


def start_topic(topic: str, board: Board) -> "TransferQueueClient":
    """Enter a board with the default manager, in place of that of an earlier launch."""
    directory = Directory(installation.current(), MANAGER)
    if not directory.exists():
        directory.reset()
    if (earlier := directory.boards().get(topic)) is not None:
        earlier.delete()
    directory.enter(topic, board)
    return get_transfer_queue_client()


class TransferQueueClient:
    """Works on the topics of one manager. It pickles."""

    def __init__(self, manager_handle: Any) -> None:
        self._directory: Directory = local(manager_handle)._directory
        self._claims: dict[Board, Claims] = {}
        self._metric_classes: dict[Board, type | None] = {}

    def add_topic(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        experience_columns: list[str],
        experience_consumers: list[str],
        timeout: float = 5.0,
        metrics: Any = None,
        topic: str | None = DEFAULT,
        max_age: int = 1,
        GBS_train: int = 0,
    ) -> None:
        if (topic := DEFAULT if topic is None else topic) in self._directory.boards():
            raise ValueError(f"topic {topic!r} exists already")
        names("topic", [topic])
        shape = (prompts_num, n_samples_per_prompt, experience_columns, experience_consumers)
        board = Board.create(self._directory.site, Layout(*shape, timeout, max_age, GBS_train))
        self._metric_classes[board] = _metrics.start(board.metrics, metrics)
        self._directory.enter(topic, board)

    def delete_topic(self, topic: str | None = DEFAULT) -> None:
        board = self._to_renumber(topic)
        self._directory.enter(topic or DEFAULT, None)
        board.delete()

    def clear_topic(self, topic: str | None = DEFAULT) -> None:
        self._to_renumber(topic).clear()

    def clear_and_resize_topic(
        self, prompts_num: int, n_samples_per_prompt: int, topic: str | None = DEFAULT
    ) -> None:
        self._to_renumber(topic).clear(prompts_num=prompts_num, group_size=n_samples_per_prompt)

    def reset_all(self) -> None:
        self._claims.clear()
        self._directory.reset()

    def get_max_len(self, topic: str | None = DEFAULT) -> int:
        return self._board(topic).layout().size

    def register_consumer_columns_dict(
        self, columns_dict: Mapping[str, Iterable[str]], topic: str | None = DEFAULT
    ) -> None:
        board = self._board(topic)
        inputs = {consumer: names(consumer, columns) for consumer, columns in columns_dict.items()}
        board.publish(board.layout(), inputs=inputs)

    def get_columns(self, consumer: str | None = None, topic: str | None = DEFAULT) -> list[str]:
        return self._board(topic).layout().columns_of(consumer)

    def put_experience(
        self,
        data_dict: Any,
        indexes: Iterable[int],
        unpad: bool = True,
        topic: str | None = DEFAULT,
        data_status: str = "ready",
    ) -> None:
        """Store rows. Indexes that are out of range are dropped."""
        started, claims, listed = time.perf_counter(), self._claims_on(topic), put_indexes(indexes)
        size = claims.board.layout().size
        if beyond := [index for index in listed if index >= size]:
            _log.warning("indexes %s are dropped: topic %r has %d rows", beyond, topic, size)
        listed = [-1 if index >= size else index for index in listed]
        claims.put(
            to_cells(data_dict, unpad=unpad), listed, [is_partial(data_status)] * len(listed)
        )
        self._directory.add_time("put", time.perf_counter() - started)

    def get_experience(
        self,
        consumer: str,
        experience_columns: Iterable[str] | None = None,
        experience_count: int | None = None,
        indexes: Iterable[int] | None = None,
        get_n_samples: bool = True,
        pad: bool = True,
        topic: str | None = DEFAULT,
        use_batch_seqlen_balance: bool = False,
        dp_size: int = 1,
        require_dp_padding: bool = False,
        allow_partial_ready_data: bool = False,
        *,
        timeout: float | None = None,
    ) -> tuple[Any, list[int]] | tuple[None, None]:
        """A batch and its indexes, ascending; or `(None, None)` if there are no rows to be had.

        `timeout` is how long to wait: by default a moment for a count, the topic's for indexes.
        """
        started, claims = time.perf_counter(), self._claims_on(topic)
        layout, dp_size = claims.board.layout(), whole_number("dp_size", dp_size, 1)
        layout.check_consumer(consumer)
        asked = experience_columns or layout.columns_of(consumer)
        if not (columns := layout.known_columns(asked, or_age=True)):
            raise ValueError(f"no columns are named, or registered for consumer {consumer!r}")
        request = _Request(claims, consumer, columns, allow_partial_ready_data)
        if indexes is not None:
            listed = sorted(layout.known_indexes(indexes))
            found = request.by_index(listed, layout.timeout if timeout is None else timeout)
        else:
            count = _picking.checked_count(layout, experience_count, get_n_samples)
            patience = PATIENCE if timeout is None else timeout
            found = request.by_count(count, get_n_samples, use_batch_seqlen_balance, patience)
        if found is None:
            return None, None
        if require_dp_padding and (experience_count is None or len(found[1]) < experience_count):
            found = with_fillers(*found, dp_size)
        batch = to_padded(found[0]) if pad else found[0]
        self._directory.add_time("get", time.perf_counter() - started)
        return batch, found[1]

    def all_consumed(
        self,
        consumer: str,
        topic: str | None = DEFAULT,
        get_n_samples: bool = True,
        *,
        finished: bool = False,
    ) -> bool:
        """Whether all rows are claimed. With `finished`, no worker may still be holding one."""
        claims = self._claims_on(topic)
        claims.move_on(consumer)
        view = claims.board.view()
        view.layout.check_consumer(consumer)
        if view.layout.partial and not get_n_samples:
            return view.has_enough_finished()
        return view.is_consumed_by(consumer, finished)

    def all_updated(self, column: str, topic: str | None = DEFAULT) -> bool:
        view = self._board(topic).view()
        ready = view.ready(view.layout.known_columns([column]), partial=False)
        return len(ready) == view.layout.size

    def reset_consumer_status(
        self, consumer: str, topic: str | None = DEFAULT, indexes: Iterable[int] | None = None
    ) -> None:
        claims = self._claims_on(topic)
        layout = claims.board.layout()
        layout.check_consumer(consumer)
        claims.move_on(consumer)
        claims.board.redo(consumer, layout.rows if indexes is None else layout.at(indexes))

    def clear_data_status(
        self, columns: Iterable[str], indexes: Iterable[int], topic: str | None = DEFAULT
    ) -> None:
        layout = (board := self._board(topic)).layout()
        erase = functools.partial(board.table.erase, columns=layout.known_columns(columns))
        board.change(erase, layout.at(indexes))

    def increment_ages(self, topic: str | None = DEFAULT) -> None:
        """Age every group that has a response, finished or not."""
        view = (board := self._board(topic)).view()
        started, ages = view.ready([RESPONSES], partial=True), []
        for group in view.layout.groups():
            ages += [max(view.layout.ages[i] + (i in started) for i in group)] * len(group)
        board.publish(view.layout, ages=ages)

    def refine_topic_for_partial_rollout(self, topic: str | None = DEFAULT) -> None:
        """Free the rows that have been trained on, and move the others to the front."""
        view = (board := self._to_renumber(topic)).view()
        freed = view.taken(TRAIN)
        kept = [index for index in range(view.layout.size) if index not in freed]
        ages = [view.layout.ages[index] for index in kept] + [0] * len(freed)
        board.renumber(view.layout, [*kept, *[None] * len(freed)], ages)

    def get_partial_rollout_stop_signal(
        self, require_max_age_all_finished: bool = True, topic: str | None = DEFAULT
    ) -> bool:
        return self._board(topic).view().is_ready_for_update(require_max_age_all_finished)

    def get_incomplete_response_num(self, topic: str | None = DEFAULT) -> int:
        return self._board(topic).view().count_unfinished()

    def prefetch_request_index(
        self, experience_num: int, topic: str | None = DEFAULT
    ) -> list[int] | None:
        return self._board(topic).reserve(experience_num)

    def get_cur_index(self, topic: str | None = DEFAULT) -> int:
        return self._board(topic).cursor()

    def update_metrics(
        self, key: str = "", value: Any = None, cumulate: bool = False, topic: str | None = DEFAULT
    ) -> None:
        _metrics.update(self._board(topic).metrics, key, value, cumulate)

    def get_metrics(self, topic: str | None = DEFAULT) -> Any:
        board = self._board(topic)
        return _metrics.read(board.metrics, self._metric_classes.get(board))

    def create_timing_item(self, name: str) -> None:
        if name in self.get_timings():
            raise ValueError(f"timer {name!r} exists already")
        self._directory.add_time(name, 0.0)

    def accumulate_timing(self, name: str, seconds: float) -> None:
        self._directory.add_time(name, float(seconds))

    def get_timing(self, name: str) -> float:
        if name not in (timings := self.get_timings()):
            raise ValueError(f"there is no timer {name!r}; there are {list(timings)}")
        return timings[name]

    def get_timings(self) -> dict[str, float]:
        return self._directory.timings()

    def reset_timings(self) -> None:
        self._directory.zero_timers(forget=False)

    def _board(self, topic: str | None) -> Board:
        topic, found = DEFAULT if topic is None else topic, self._directory.boards()
        if topic not in found:
            raise ValueError(f"there is no topic {topic!r}; there are {list(found)}")
        return found[topic]

    def _claims_on(self, topic: str | None) -> Claims:
        board = self._board(topic)
        return self._claims.setdefault(board, Claims(board))

    def _to_renumber(self, topic: str | None) -> Board:
        """This client's next puts are meant for the new rows, so it forgets its claims."""
        board = self._board(topic)
        self._claims.pop(board, None)
        return board


def is_partial(data_status: str) -> bool:
    if data_status not in ("ready", "partial_ready"):
        raise ValueError(f"data_status must be 'ready' or 'partial_ready', not {data_status!r}")
    return data_status == "partial_ready"


@dataclasses.dataclass
class _Request:
    """One consumer's read of some columns, by index or by count."""

    claims: Claims
    consumer: str
    columns: list[str]
    partial: bool

    def by_index(self, indexes: list[int], timeout: float) -> tuple[Cells, list[int]] | None:
        view, ready = self.claims.board.wait_for(
            self.columns, indexes, timeout, partial=self.partial
        )
        if not ready:
            return None
        if ready != indexes and not self.partial:
            raise timed_out(view, self.columns, indexes, partial=False)
        return self.claims.take_these(view, self.consumer, self.columns, ready), ready

    def by_count(
        self, count: int, grouped: bool, balance: bool, timeout: float
    ) -> tuple[Cells, list[int]] | None:
        if self.partial and grouped:
            raise ValueError("allow_partial_ready_data needs get_n_samples=False")
        board = self.claims.board
        layout = board.layout()
        trains = layout.partial and grouped

        def pick(view: View, eligible: set[int]) -> list[int]:
            if self.partial or trains:
                units = _picking.units_of(view, eligible, grouped)
                oldest = sorted(units, key=lambda unit: -view.layout.ages[unit.start])
                return sorted(_picking.first(oldest, count, or_fewer=self.partial))
            return sorted(
                _picking.spread(board, view, self.consumer, eligible, count, grouped, balance)
            )

        quota = layout.train_rows if trains else 0
        found = self.claims.take(
            self.consumer, self.columns, pick, partial=self.partial, quota=quota, timeout=timeout
        )
        return found if found is None or self.partial else with_fillers(*found, count)
