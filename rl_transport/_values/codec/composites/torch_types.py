"""The types of torch and tensordict that are not plain tensors."""

import importlib
from typing import Any

from rl_transport._values.codec.composites.composite import Composite


def _decode_dtype(name: Any) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name[:40]!r}")
    return dtype


def _encode_jagged(tensor: Any) -> Any:
    ragged = next(axis for axis, size in enumerate(tensor.shape) if type(size) is not int)
    return tensor.values().detach(), tensor.offsets(), tensor.lengths(), ragged


def _decode_jagged(state: Any) -> Any:
    values, offsets, lengths, ragged = state
    torch = importlib.import_module("torch")
    # Torch's kernels trust the offsets, so wrong ones would reach outside the values.
    rows = offsets.diff() if lengths is None else lengths
    starts, size = offsets[:-1], values.shape[ragged - 1]
    if (
        {offsets.dtype, rows.dtype} - {torch.int32, torch.int64}
        or not (ragged >= 1 and offsets.ndim == 1 and len(offsets) and rows.shape == starts.shape)
        or ((starts < 0) | (starts > size) | (rows < 0) | (rows > size - starts)).any()
    ):
        raise ValueError("its rows do not lie within its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=ragged)


def _layout(collection: Any) -> Any:
    names = collection.names
    return tuple(collection.batch_size), names if any(names) else None


def _encode_tensor_dict(collection: Any) -> Any:
    return dict(collection.items()), *_layout(collection), collection.device is not None


def _decode_tensor_dict(state: Any) -> Any:
    entries, batch_size, names, has_device = state
    torch, tensordict = map(importlib.import_module, ("torch", "tensordict"))
    for entry in entries.values():
        if not (isinstance(entry, torch.Tensor) or tensordict.is_tensor_collection(entry)):
            raise ValueError(f"it holds a bare {type(entry).__name__}")
    # The reader has already put the tensors where it wants them.
    devices = (entry.device for entry in entries.values() if entry.device is not None)
    device = next(devices, "cpu") if has_device else None
    return tensordict.TensorDict(entries, batch_size, device=device, names=names)


def _encode_non_tensor(entry: Any) -> Any:
    return entry.data, *_layout(entry)


def _decode_non_tensor(state: Any) -> Any:
    data, batch_size, names = state
    tensordict = importlib.import_module("tensordict")
    return tensordict.NonTensorData(data=data, batch_size=batch_size, names=names)


def _lazy_stack(class_name: str) -> Composite:
    def encode(stack: Any) -> Any:
        return list(stack.tensordicts), stack.stack_dim, stack.names[stack.stack_dim]

    def decode(state: Any) -> Any:
        members, axis, name = state
        kind = getattr(importlib.import_module("tensordict"), class_name)
        return kind(*members, stack_dim=axis, stack_dim_name=name)

    return Composite(f"tensordict.{class_name}", encode, decode)


def _decode_parameters(state: Any) -> Any:
    kind = importlib.import_module("tensordict.nn").TensorDictParams
    return kind(_decode_tensor_dict(state), no_convert=True)


COMPOSITES = (
    Composite("torch.Size", list, lambda sizes: importlib.import_module("torch").Size(sizes)),
    Composite("torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _decode_dtype),
    Composite("torch.device", str, lambda name: importlib.import_module("torch").device(name)),
    Composite("torch.NestedTensor", _encode_jagged, _decode_jagged),
    Composite("tensordict.TensorDict", _encode_tensor_dict, _decode_tensor_dict),
    # These are views of a file or of another TensorDict. They arrive as plain ones.
    Composite(
        "tensordict.view",
        _encode_tensor_dict,
        _decode_tensor_dict,
        tuple(
            f"tensordict.{name}"
            for name in ("PersistentTensorDict", "_SubTensorDict", "_CustomOpTensorDict")
        ),
    ),
    Composite("tensordict.TensorDictParams", _encode_tensor_dict, _decode_parameters),
    Composite("tensordict.NonTensorData", _encode_non_tensor, _decode_non_tensor),
    _lazy_stack("NonTensorStack"),
    _lazy_stack("LazyStackedTensorDict"),
)
