"""A dock's shape, and what its rows hold at one moment, by the host's indexes."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from rl_transport.compat.mindspeed._names import AGE, RESPONSES, ROLLOUT


def whole_number(name: str, value: Any, low: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    return number


def names(what: str, listed: Iterable[str]) -> list[str]:
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise TypeError(f"{what} must be a list of names, not {type(listed).__name__}")
    distinct = list(dict.fromkeys(listed))
    if not all(isinstance(name, str) and name for name in distinct):
        raise ValueError(f"each name in {what} must be a string that is not empty: {distinct}")
    return distinct


def index_list(indexes: Any) -> list[int]:
    if not isinstance(indexes, Iterable):
        raise ValueError(f"indexes must list the rows, and is {indexes!r}")
    return [operator.index(index) for index in indexes]


@dataclasses.dataclass
class Layout:
    """A dock's shape, and which row of its table stands behind each of the host's indexes."""

    prompts_num: int
    group_size: int
    columns: list[str]
    consumers: list[str]
    timeout: float
    max_age: int = 1
    train_groups: int = 0
    inputs: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The columns that consumers get when they name none."""
    rows: list[int] = dataclasses.field(default_factory=list)
    """The table's row behind each index. A freed index gets a new one, which no late put knows."""
    ages: list[int] = dataclasses.field(default_factory=list)
    cursor_start: int = 0

    def __post_init__(self) -> None:
        self.prompts_num = whole_number("prompts_num", self.prompts_num, 1)
        self.group_size = whole_number("n_samples_per_prompt", self.group_size, 1)
        self.columns = names("experience_columns", self.columns)
        self.consumers = names("experience_consumers", self.consumers)
        self.max_age = whole_number("max_age", self.max_age, 1)
        self.train_groups = whole_number("GBS_train", self.train_groups, 0)
        if not self.timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, not {self.timeout}")
        if self.partial and not 1 <= self.train_groups <= self.prompts_num:
            raise ValueError(
                f"partial rollout needs a GBS_train from 1 to prompts_num, {self.prompts_num}, "
                f"not {self.train_groups}"
            )

    @property
    def size(self) -> int:
        return self.prompts_num * self.group_size

    @property
    def partial(self) -> bool:
        return self.max_age > 1

    @property
    def train_rows(self) -> int:
        return self.train_groups * self.group_size

    def groups(self) -> list[range]:
        return [range(at, at + self.group_size) for at in range(0, self.size, self.group_size)]

    def known_columns(self, columns: Iterable[str], *, or_age: bool = False) -> list[str]:
        listed = names("experience_columns", columns)
        for column in listed:
            if column not in self.columns and not (or_age and self.partial and column == AGE):
                raise ValueError(f"there is no column {column!r}; there are {self.columns}")
        return listed

    def stored(self, columns: Iterable[str]) -> list[str]:
        """Less the age, which under partial rollout is no cell."""
        return [column for column in columns if not (self.partial and column == AGE)]

    def columns_of(self, consumer: str | None) -> list[str]:
        return list(self.columns if consumer is None else self.inputs.get(consumer, ()))

    def at(self, indexes: Any) -> list[int]:
        """The rows behind indexes, less the fillers."""
        real = self.known_indexes(index for index in index_list(indexes) if index >= 0)
        return [self.rows[index] for index in real]

    def check_consumer(self, consumer: str) -> None:
        if consumer not in self.consumers:
            raise ValueError(f"there is no consumer {consumer!r}; there are {self.consumers}")

    def known_indexes(self, indexes: Any) -> list[int]:
        listed = index_list(indexes)
        for index in listed:
            if not 0 <= index < self.size:
                raise ValueError(f"there is no index {index}; they go from 0 to {self.size - 1}")
        return listed


class View:
    """The state of a dock's rows at one moment, by the host's indexes."""

    def __init__(self, layout: Layout, rows: Mapping[int, Any]) -> None:
        self.layout = layout
        self.rows = rows
        self._stored = [(at, rows[row]) for at, row in enumerate(layout.rows) if row in rows]

    def ready(self, columns: Iterable[str], *, partial: bool) -> set[int]:
        """The indexes that have these columns. With `partial`, a partial cell will do."""
        needed = frozenset(self.layout.stored(columns))
        return {
            index
            for index, row in self._stored
            if needed <= row.whole or (partial and needed - row.whole <= row.partial)
        }

    def taken(self, consumer: str) -> set[int]:
        """The indexes that a consumer holds, or is done with."""
        return self.held(consumer) | {i for i, row in self._stored if _is_done(consumer, row)}

    def held(self, consumer: str) -> set[int]:
        return {
            index
            for index, row in self._stored
            if consumer in row.leased and not _is_done(consumer, row)
        }

    def is_consumed_by(self, consumer: str, finished: bool) -> bool:
        taken = self.taken(consumer) - self.held(consumer) if finished else self.taken(consumer)
        return len(taken) >= (self.layout.train_rows if self.layout.partial else self.layout.size)

    def finished(self) -> set[int]:
        return self.ready([RESPONSES], partial=False)

    def whole_groups(self, indexes: set[int]) -> list[range]:
        return [group for group in self.layout.groups() if indexes.issuperset(group)]

    def has_enough_finished(self) -> bool:
        return len(self.whole_groups(self.finished())) >= self.layout.train_groups

    def is_ready_for_update(self, oldest_too: bool) -> bool:
        last = self.layout.max_age - 1
        oldest = {index for index, age in enumerate(self.layout.ages) if age >= last}
        return self.has_enough_finished() and (not oldest_too or oldest <= self.finished())

    def count_unfinished(self) -> int:
        return len(self.ready(["prompts"], partial=True) - self.finished())


def _is_done(consumer: str, row: Any) -> bool:
    """A response ends its rollout whoever puts it, also if the worker that claimed it then dies."""
    was_claimed = consumer in row.leased or consumer in row.returns
    return consumer in row.done or (consumer == ROLLOUT and was_claimed and RESPONSES in row.whole)
