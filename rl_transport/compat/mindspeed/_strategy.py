"""`DataStrategy`, which builds a trainer's docks."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

from rl_transport.compat._host import host_module
from rl_transport.compat._remote import RemoteHandle, local
from rl_transport.compat.mindspeed._batches import Cells, numbers_as_cells, to_cells
from rl_transport.compat.mindspeed._claims import put_indexes
from rl_transport.compat.mindspeed._dock import GRPOTransferDock, MMGRPOTransferDock
from rl_transport.compat.mindspeed._names import COMPLETED, RESPONSES, TRAIN, pipeline_inputs
from rl_transport.compat.mindspeed._topics import (
    DEFAULT,
    TransferQueueClient,
    is_partial,
    start_topic,
)

_STRATEGIES = {
    **dict.fromkeys(("td", "dock", "transfer_dock"), "td"),
    **dict.fromkeys(("tq", "queue", "transfer_queue"), "tq"),
}


@dataclasses.dataclass
class TransferDocks:
    """The docks that the host's workers are given, under the host's names."""

    td: Any = None
    mm_td: Any = None
    sampling_td: Any = None
    mm_sampling_td: Any = None


class TopicDock(GRPOTransferDock):
    """A dock that is also a topic, with the calls that workers add under the "tq" strategy."""

    def put_experience(
        self,
        data_dict: Any,
        indexes: Iterable[int] | None = None,
        is_prompt: bool = False,
        unpad: bool = True,
        data_status: str = "ready",
    ) -> None:
        cells, finished = to_cells(data_dict, unpad=unpad), not is_partial(data_status)
        if RESPONSES in cells:
            cells.setdefault(COMPLETED, numbers_as_cells([finished]) * len(cells[RESPONSES]))
        self._store(cells, put_indexes(indexes), is_prompt)

    def get_columns(self, consumer: str | None = None) -> list[str]:
        return self._board.layout().columns_of(consumer)

    def get_experience_dict(
        self,
        experience_columns: list[str],
        indexes: Iterable[int] | None = None,
        get_n_samples: bool = True,
    ) -> Cells:
        if indexes is None:
            return {}
        columns = dict.fromkeys(experience_columns)
        return dict(zip(columns, self._get(columns, indexes), strict=True))


class DataStrategy:
    """Builds docks for GRPO, PPO or DAPO. Under "tq" they are topics as well."""

    td = property(operator.attrgetter("docks.td"))
    mm_td = property(operator.attrgetter("docks.mm_td"))
    sampling_td = property(operator.attrgetter("docks.sampling_td"))
    mm_sampling_td = property(operator.attrgetter("docks.mm_sampling_td"))

    def __init__(self, rl_config: Any, strategy: str | None = None) -> None:
        chosen = str(strategy or getattr(rl_config, "data_strategy", None) or "td").strip().lower()
        if chosen not in _STRATEGIES:
            raise ValueError(f"there is no data_strategy {chosen!r}; there are {list(_STRATEGIES)}")
        self.rl_config, self.strategy = rl_config, _STRATEGIES[chosen]
        self.docks = TransferDocks()
        self.tq: TransferQueueClient | None = None

    def build_grpo(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        metrics: Any,
        max_age: int,
        gbs_train: int,
        addition_columns: list[str] | None = None,
        reuse_image_embeds: bool = False,
        dataset_additional_keys: list[str] | None = None,
    ) -> TransferDocks:
        shape = (prompts_num, n_samples_per_prompt, metrics, max_age, gbs_train)
        self.docks.td = self._dock(DEFAULT, shape, addition_columns, [], dataset_additional_keys)
        self.docks.mm_td = _media_dock(prompts_num, n_samples_per_prompt, reuse_image_embeds)
        return self.docks

    def build_ppo(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        metrics: Any,
        addition_columns: list[str] | None = None,
        addition_consumers: list[str] | None = None,
        dataset_additional_keys: list[str] | None = None,
    ) -> TransferDocks:
        shape = (prompts_num, n_samples_per_prompt, metrics, 1, 0)
        consumers = ["ppo_metrics", *(addition_consumers or ())]
        self.docks.td = self._dock(
            DEFAULT, shape, addition_columns, consumers, dataset_additional_keys
        )
        return self.docks

    def build_dapo(
        self,
        should_filter: bool,
        max_num_prompt_in_batch: int,
        td_max_len: int,
        n_samples_per_prompt: int,
        metrics: Any,
        max_age: int,
        gbs_train: int,
        addition_columns: list[str] | None = None,
        addition_consumers: list[str] | None = None,
        dataset_additional_keys: list[str] | None = None,
    ) -> TransferDocks:
        additions = (addition_columns, addition_consumers, dataset_additional_keys)
        generated = (td_max_len, n_samples_per_prompt, metrics, max_age, gbs_train)
        media = _media_dock(gbs_train, n_samples_per_prompt)
        if should_filter:
            prompts = max_num_prompt_in_batch
            kept = (prompts, n_samples_per_prompt, metrics, 1, prompts)
            self.docks.td = self._dock(DEFAULT, kept, *additions)
            self.docks.mm_td = _media_dock(prompts, n_samples_per_prompt)
            self.docks.sampling_td = self._dock("sampling", generated, *additions)
            self.docks.mm_sampling_td = media
        else:
            self.docks.td, self.docks.mm_td = self._dock(DEFAULT, generated, *additions), media
        return self.docks

    def put_main(self, data_dict: Any, indexes: Iterable[int], is_prompt: bool = False) -> None:
        self._main().put_experience(data_dict, indexes, is_prompt)

    put_experience = put_main

    def put_sampling(self, data_dict: Any, indexes: Iterable[int], is_prompt: bool = False) -> None:
        if self.sampling_td:
            local(self.sampling_td).put_experience(data_dict, indexes, is_prompt)

    def put_mm(self, batch: Any, indexes: Iterable[int], sampling: bool = False) -> None:
        if dock := self.mm_sampling_td if sampling else self.mm_td:
            local(dock).put_experience(batch, indexes)

    def put_mm_data(self, data_dict: Any, indexes: Iterable[int], sampling: bool = False) -> None:
        self.put_mm(data_dict, indexes, sampling)

    def clear_main(self, consumer: str | None = None) -> None:
        self._main().clear(consumer or TRAIN)

    def clear_sampling(self, consumer: str | None = None) -> None:
        if self.sampling_td:
            local(self.sampling_td).clear(consumer or TRAIN)

    def clear_mm(self, sampling: bool = False) -> None:
        if dock := self.mm_sampling_td if sampling else self.mm_td:
            local(dock).clear()

    def get_metrics(self) -> Any:
        return self._main().get_metrics()

    def update_metrics(self, key: str, value: Any = None, cumulate: bool = False) -> None:
        self._main().update_metrics(key, value, cumulate)

    def prefetch_main_index(self, data_num: int) -> list[int] | None:
        return self._main().prefetch_request_index(data_num)

    def prefetch_sampling_index(self, data_num: int) -> list[int] | None:
        dock: GRPOTransferDock | None = local(self.sampling_td)
        return None if dock is None else dock.prefetch_request_index(data_num)

    def get_cur_index(self) -> int:
        return self._main().get_cur_index()

    def _main(self) -> GRPOTransferDock:
        if self.td is None:
            raise ValueError("there is no dock yet; call build_grpo, build_ppo or build_dapo")
        dock: GRPOTransferDock = local(self.td)
        return dock

    def _dock(
        self,
        topic: str,
        shape: tuple[int, int, Any, int, int],
        columns: list[str] | None,
        consumers: list[str] | None,
        dataset_keys: list[str] | None,
    ) -> RemoteHandle:
        """`shape` has the first five arguments of a dock."""
        if self.strategy == "td":
            return GRPOTransferDock.remote(*shape, columns, consumers)
        if getattr(self.rl_config, "multi_turn_enable", False):
            columns = [*(columns or ()), "response_mask", "tool_call_num"]
        dock = TopicDock(*shape, columns, consumers)
        board, layout = dock._board, dock._board.layout()
        inputs = pipeline_inputs(
            self.rl_config, dataset_keys or [], partial=layout.partial, multimodal=_is_multimodal()
        )
        board.publish(layout, inputs=inputs)
        self.tq = start_topic(topic, board)
        return RemoteHandle(dock)


def _is_multimodal() -> bool:
    utilities = host_module("mindspeed_rl.utils.utils")
    return utilities is not None and bool(utilities.is_multimodal())


def _media_dock(*arguments: Any) -> RemoteHandle | None:
    return MMGRPOTransferDock.remote(*arguments) if _is_multimodal() else None
