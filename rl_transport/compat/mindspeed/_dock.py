"""The docks of the "td" strategy."""

from collections.abc import Iterable, Sequence
from typing import Any

from rl_transport.compat._remote import Remotable
from rl_transport.compat.mindspeed import _metrics, _picking
from rl_transport.compat.mindspeed._batches import (
    Cells,
    numbers_as_cells,
    to_cells,
    to_padded,
    with_fillers,
)
from rl_transport.compat.mindspeed._board import Board, installation, timed_out
from rl_transport.compat.mindspeed._claims import PATIENCE, Claims, put_indexes
from rl_transport.compat.mindspeed._layout import Layout, View, index_list, names, whole_number
from rl_transport.compat.mindspeed._names import (
    AGE,
    COLUMNS,
    COMPLETED,
    CONSUMERS,
    MULTIMODAL_COLUMNS,
    RESPONSES,
    ROLLOUT,
    TRAIN,
    multimodal_inputs,
)


def _seconds(timeout: float | None) -> float:
    return installation.timeout if timeout is None else timeout


class TransferDock(Remotable):
    """Rows of named columns. Each one made is a new dock, which its pickled copies share."""

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        experience_columns: Iterable[str],
        timeout: float | None = None,
        timeout_interval: float | None = None,
    ) -> None:
        columns = names("experience_columns", experience_columns)
        layout = Layout(prompts_num, n_samples_per_prompt, columns, [], _seconds(timeout))
        self._attach(Board.create(installation.current(), layout), timeout_interval)

    def _attach(self, board: Board, timeout_interval: float | None = None) -> None:
        layout = board.layout()
        self._board, self._claims = board, Claims(board)
        self.prompts_num, self.n_samples_per_prompt = layout.prompts_num, layout.group_size
        self.max_len, self.experience_columns = layout.size, list(layout.columns)
        self.timeout = layout.timeout
        self.timeout_interval = 5 if timeout_interval is None else timeout_interval

    @property
    def experience_data(self) -> Cells:
        return self.get_experience_data()

    @property
    def experience_data_status(self) -> dict[str, Any]:
        return self.get_experience_status()

    def get_experience_data(self) -> Cells:
        """A copy of every cell, with None for those that are empty."""
        view, data = self._board.view(), {}
        for column in view.layout.columns:
            indexes = sorted(view.ready([column], partial=True))
            cells = self._board.read(view.layout, [column], indexes)[column]
            found = dict(zip(indexes, cells, strict=True))
            data[column] = [found.get(index) for index in range(view.layout.size)]
        return data

    def get_experience_status(self) -> dict[str, Any]:
        view = self._board.view()
        ready = {column: view.ready([column], partial=True) for column in view.layout.columns}
        if view.layout.partial:
            for column in (RESPONSES, "response_length"):
                ready[column] -= view.held(ROLLOUT)
        return {column: _flags(view, indexes) for column, indexes in ready.items()}

    def get_experience_len(self) -> int:
        return self.max_len

    def delete(self) -> None:
        """Free the rows for good, as ending the host's actor would."""
        self._board.delete()

    def _put(
        self,
        experience_columns: Sequence[str],
        experience: Sequence[Sequence[Any]],
        indexes: Iterable[int] | None = None,
    ) -> None:
        if len(experience) != len(experience_columns):
            raise ValueError(f"{len(experience)} lists for the columns {list(experience_columns)}")
        cells = dict(zip(experience_columns, map(list, experience), strict=True))
        self._claims.put(cells, put_indexes(indexes))

    def _get(self, experience_columns: Iterable[str], indexes: Iterable[int]) -> list[list[Any]]:
        layout = self._board.layout()
        columns, listed = layout.known_columns(experience_columns), layout.known_indexes(indexes)
        view = self._wait_for(columns, listed, self.timeout)
        return list(self._board.read(view.layout, columns, listed).values())

    def _wait_for(self, columns: list[str], indexes: list[int], timeout: float) -> View:
        view, ready = self._board.wait_for(columns, indexes, timeout, partial=True)
        if ready != indexes:
            raise timed_out(view, columns, indexes, partial=True)
        return view


class GRPOTransferDock(TransferDock):
    """Every consumer gets every row once. Workers that share a consumer's name split the rows."""

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        metrics: Any = None,
        max_age: int = 1,
        GBS_train: int = 0,
        addition_columns: Iterable[str] | None = None,
        addition_consumers: Iterable[str] | None = None,
        timeout: float | None = None,
        timeout_interval: float | None = None,
    ) -> None:
        layout = Layout(
            prompts_num,
            n_samples_per_prompt,
            [*COLUMNS, *names("addition_columns", addition_columns or ())],
            [*CONSUMERS, *names("addition_consumers", addition_consumers or ())],
            _seconds(timeout),
            max_age,
            GBS_train,
        )
        self._attach(Board.create(installation.current(), layout), timeout_interval)
        self.experience_consumers = layout.consumers
        self._metric_class = _metrics.start(self._board.metrics, metrics)

    def put_experience(
        self, data_dict: Any, indexes: Iterable[int] | None = None, is_prompt: bool = False
    ) -> None:
        """Store rows. Negative indexes, such as those of fillers, are passed over."""
        self._store(to_cells(data_dict), put_indexes(indexes), is_prompt)

    def get_experience(
        self,
        consumer: str,
        experience_columns: Iterable[str],
        experience_count: int | None = None,
        dp_size: int = 1,
        indexes: Iterable[int] | None = None,
        get_n_samples: bool = True,
        use_batch_seqlen_balance: bool = False,
        allow_partial_ready_data: bool = False,
        *,
        timeout: float | None = None,
    ) -> tuple[Any, list[int]] | tuple[None, None]:
        """A padded batch and its indexes, or `(None, None)` if there are too few rows to claim.

        `timeout` is how long to wait: by default a moment for a count, the dock's for indexes.
        """
        layout = self._board.layout()
        layout.check_consumer(consumer)
        columns = layout.known_columns(experience_columns, or_age=True)
        dp_size = whole_number("dp_size", dp_size, 1)
        resuming = layout.partial and consumer == ROLLOUT
        if resuming and AGE not in columns:
            columns.append(AGE)
        if indexes is not None:
            if not (listed := layout.known_indexes(indexes)):
                return None, None
            view = self._wait_for(columns, listed, self.timeout if timeout is None else timeout)
            return to_padded(self._claims.take_these(view, consumer, columns, listed)), listed

        count = _picking.checked_count(layout, experience_count, get_n_samples)
        if layout.size % count and not layout.partial:
            raise ValueError(f"experience_count must divide the {layout.size} rows, not be {count}")
        if resuming and get_n_samples:
            raise ValueError(f"under partial rollout, {ROLLOUT} must pass get_n_samples=False")

        def pick(view: View, eligible: set[int]) -> list[int]:
            if resuming:
                return sorted(eligible - view.finished())[:count]
            if layout.partial:
                eligible &= {i for group in view.whole_groups(view.finished()) for i in group}
                return _picking.first(_picking.units_of(view, eligible, get_n_samples), count)
            return _picking.spread(
                self._board,
                view,
                consumer,
                eligible,
                count,
                get_n_samples,
                use_batch_seqlen_balance,
            )

        quota = layout.train_rows if (get_n_samples or layout.partial) and not resuming else 0
        patience = PATIENCE if timeout is None else timeout
        found = self._claims.take(
            consumer, columns, pick, partial=True, quota=quota, timeout=patience
        )
        if found is None:
            return None, None
        if len(found[1]) < count:
            found = with_fillers(*found, dp_size if resuming else count)
        return to_padded(found[0]), found[1]

    def all_consumed(
        self, consumer: str, get_n_samples: bool = True, *, finished: bool = False
    ) -> bool:
        """Whether all rows are claimed. With `finished`, no worker may still be holding one."""
        self._claims.move_on(consumer)
        view = self._board.view()
        view.layout.check_consumer(consumer)
        if view.layout.partial and consumer == ROLLOUT:
            return view.has_enough_finished()
        return view.is_consumed_by(consumer, finished)

    def get_consumer_status(self) -> dict[str, Any]:
        view = self._board.view()
        return {consumer: _flags(view, view.taken(consumer)) for consumer in view.layout.consumers}

    def get_update_ready(self, require_max_age_all_finished: bool = True) -> bool:
        return self._board.view().is_ready_for_update(require_max_age_all_finished)

    def get_incomplete_response_num(self) -> int:
        return self._board.view().count_unfinished()

    def prefetch_request_index(self, experience_num: int) -> list[int] | None:
        return self._board.reserve(experience_num)

    def get_cur_index(self) -> int:
        return self._board.cursor()

    def update_metrics(self, key: str = "", value: Any = None, cumulate: bool = False) -> None:
        _metrics.update(self._board.metrics, key, value, cumulate)

    def get_metrics(self) -> Any:
        return _metrics.read(self._board.metrics, self._metric_class)

    def clear(self, consumer: str = TRAIN) -> None:
        """Free every row or, under partial rollout, those that `consumer` took."""
        self._claims.forget()
        view = self._board.view()
        layout = view.layout
        if not layout.partial:
            self._board.clear()
            return
        layout.check_consumer(consumer)
        freed, started = view.taken(consumer), view.ready(["input_ids"], partial=True)
        ages = [-1 if i in freed else age + (i in started) for i, age in enumerate(layout.ages)]
        group_ages = {group: max(ages[index] for index in group) for group in layout.groups()}
        groups = sorted(group_ages, key=lambda group: -group_ages[group])
        self._board.renumber(
            layout,
            [None if index in freed else index for group in groups for index in group],
            [max(0, group_ages[group]) for group in groups for _ in group],
        )

    def _store(self, cells: Cells, indexes: list[int], is_prompt: bool) -> None:
        layout = self._board.layout()
        completed = cells.pop(COMPLETED, None)
        if is_prompt:
            self._claims.forget()
        if not layout.partial:
            self._claims.put(cells, indexes)
            return
        cells.pop(AGE, None)
        unfinished = [is_prompt] * len(indexes)
        if RESPONSES in cells and not is_prompt:
            if completed is None or len(completed) != len(cells[RESPONSES]):
                raise ValueError(f"a put of {RESPONSES} needs a {COMPLETED} flag for each of them")
            unfinished[: len(completed)] = [not flag.any() for flag in completed][: len(indexes)]
        if is_prompt:
            self._claims.put(cells, indexes)
            cells = {
                RESPONSES: numbers_as_cells([-1]) * len(indexes),
                "response_length": numbers_as_cells([0]) * len(indexes),
            }
        rows = zip(self._claims.put(cells, indexes, unfinished), unfinished, strict=True)
        if to_resume := [row for row, again in rows if again and row is not None]:
            self._board.redo(ROLLOUT, to_resume)


class MMGRPOTransferDock(TransferDock):
    """For images and video, with one row per prompt. Puts name prompts, and gets name samples."""

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        reuse_image_embeds: bool = False,
        timeout: float | None = None,
        timeout_interval: float | None = None,
    ) -> None:
        samples = whole_number("n_samples_per_prompt", n_samples_per_prompt, 1)
        super().__init__(prompts_num, 1, MULTIMODAL_COLUMNS, timeout, timeout_interval)
        self.n_samples_per_prompt = samples
        self.consumer_columns = multimodal_inputs(reuse_image_embeds)

    def get_columns(self, consumer: str) -> list[str]:
        """The consumer's columns, or none while one of them has no data."""
        view, columns = self._board.view(), self.consumer_columns.get(consumer, [])
        return list(columns) if all(view.ready([c], partial=True) for c in columns) else []

    def put_experience(self, batch: Any, indexes: Iterable[int] | None = None) -> None:
        """Store the multimodal columns of a batch. Other keys and spare indexes are ignored."""
        listed, keys = put_indexes(indexes), set(batch.keys())
        by_length: dict[int, Cells] = {}
        for name in self.experience_columns:
            if name in keys and batch[name] is not None:
                column = list(batch[name])
                by_length.setdefault(len(column), {})[name] = column
        for length, cells in by_length.items():
            self._claims.put(cells, listed[:length])

    def get_experience(
        self,
        consumer: str,
        experience_columns: Iterable[str],
        indexes: Iterable[int] | None = None,
        get_n_samples: bool = True,
    ) -> dict[str, Any]:
        """The prompts' cells, joined into one value per column. Does not wait."""
        cells = self.get_experience_dict(experience_columns, indexes, get_n_samples)
        return {name: _joined(name, column) for name, column in cells.items()}

    def get_experience_dict(
        self,
        experience_columns: Iterable[str],
        indexes: Iterable[int] | None = None,
        get_n_samples: bool = True,
    ) -> Cells:
        prompts: list[int] = []
        for sample in index_list(() if indexes is None else indexes):
            # A filler repeats the row before it.
            prompts += prompts[-1:] if sample < 0 else [sample // self.n_samples_per_prompt]
        if not (prompts := prompts[:: self.n_samples_per_prompt if get_n_samples else 1]):
            return {}
        view = self._board.view()
        columns = view.layout.known_columns(experience_columns)
        view.layout.known_indexes(prompts)
        for column in columns:
            if empty := set(prompts) - view.ready([column], partial=True):
                raise ValueError(f"column {column!r} has no data for prompt {min(empty)}")
        return self._board.read(view.layout, columns, prompts)

    def clear(self) -> None:
        self._board.clear()


def _joined(name: str, cells: list[Any]) -> Any:
    import torch

    if name == "labels":
        return cells
    if name in ("image_num", "video_num", "video_fps"):
        return torch.cat([torch.as_tensor(cell).reshape(-1, 1) for cell in cells])
    return torch.cat(cells, dim=1 if name in ("image", "video") else 0)


def _flags(view: View, indexes: set[int]) -> Any:
    import torch

    return torch.tensor([index in indexes for index in range(view.layout.size)], dtype=torch.int32)
