"""The dock for images and video, with one row per prompt."""

from collections.abc import Iterable
from typing import Any

from rl_transport.compat.mindspeed._batches import Cells
from rl_transport.compat.mindspeed._claims import put_indexes
from rl_transport.compat.mindspeed._dock import TransferDock
from rl_transport.compat.mindspeed._layout import index_list, whole_number
from rl_transport.compat.mindspeed._names import MULTIMODAL_COLUMNS, multimodal_inputs


class MMGRPOTransferDock(TransferDock):
    """Puts name prompts. Gets name samples, `n_samples_per_prompt` of which share a prompt."""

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
