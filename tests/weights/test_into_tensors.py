"""Targets in every state that a tensor can be in. Each is filled, or refused and left alone."""

import numpy as np
import pytest

import rl_transport as rt
from tests.weights.support import fills, refuses

torch = pytest.importorskip("torch")
ml_dtypes = pytest.importorskip("ml_dtypes")


@pytest.fixture
def join(join):
    return lambda: join(allow_pickle=True)  # sparse and quantized tensors travel as pickles


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.zeros(2, device="meta"), "meta device"),
        (lambda: torch.nn.UninitializedParameter(), "lazy"),
        (lambda: torch.zeros(2, requires_grad=True) * 2, "computed from"),
        (lambda: torch.zeros(1).expand(2), "expanded"),
        (lambda: torch.quantize_per_tensor(torch.zeros(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.zeros(2, dtype=torch.bool), "dtype"),
        (lambda: torch.zeros(3).to_sparse(), "shape"),
    ],
)
def test_a_tensor_that_would_not_keep_the_weights_is_refused(pair, make, cause):
    first = torch.zeros(2)
    refuses(pair, [torch.ones(2)] * 2, [first, make()], rf"into\[1\] .*{cause}")
    assert not first.any()


def test_a_view_of_a_parameter_is_filled_through(pair):
    parameter = torch.nn.Parameter(torch.zeros(2, 3))
    fills(pair, torch.arange(6.0).reshape(3, 2), parameter.t())
    assert parameter.tolist() == [[0, 2, 4], [1, 3, 5]]


def test_sparse_and_dense_tensors_fill_each_other(pair):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    target = [torch.zeros(2, 2).to_sparse(), torch.eye(2).to_sparse(), torch.ones(2, 2)]
    fills(pair, [dense, dense.to_sparse(), dense.to_sparse()], target)
    assert [each.to_dense().tolist() for each in target] == [dense.tolist()] * 3
    assert [each.is_sparse for each in target] == [True, True, False]


def test_a_quantized_tensor_takes_the_scale_too(pair):
    source = torch.quantize_per_tensor(torch.tensor([1.0, 20.0]), 0.5, 3, torch.qint8)
    target = torch.quantize_per_tensor(torch.zeros(2), 0.1, 0, torch.qint8)
    fills(pair, [source], [target])
    assert target.dequantize().tolist() == [1, 20]


def test_a_jagged_tensor_is_filled_row_by_row(pair):
    def jagged(fill, *lengths):
        rows = [torch.full((length,), fill) for length in lengths]
        return torch.nested.nested_tensor(rows, layout=torch.jagged)

    target = jagged(0.0, 1, 3)
    refuses(pair, [jagged(5.0, 2, 2)], [target], r"into\[0\]\[0\] has the shape")
    fills(pair, [jagged(7.0, 1, 3)], [target])
    assert target.values().tolist() == [7] * 4


def test_a_tensor_that_fails_late_takes_back_those_before_it(pair):
    class Stubborn(torch.Tensor):
        def copy_(self, source):
            if source.any():
                raise RuntimeError("not today")

    sparse, dense = torch.eye(2).to_sparse(), torch.zeros(2)
    target = [dense, sparse, torch.zeros(2).as_subclass(Stubborn)]
    source = [torch.ones(2), torch.ones(2, 2), torch.ones(2)]
    refuses(pair, source, target, r"into\[2\] .*not today")
    assert (dense.tolist(), sparse.to_dense().tolist()) == ([0, 0], [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.tensor([1.0, 70_000.0]), torch.zeros(2, dtype=torch.float16)),
        (torch.tensor([torch.nan, -70_000.0]), torch.zeros(2, dtype=torch.float16)),
        (torch.tensor([torch.inf, 1e5], dtype=torch.bfloat16), np.zeros(2, np.float16)),
        (torch.tensor([1, 2**31]), torch.zeros(2, dtype=torch.int32)),
        (torch.tensor([1, -1]), torch.zeros(2, dtype=torch.uint8)),
        (torch.tensor([1, 70_000]), torch.zeros(2, dtype=torch.float16)),
        (np.array([1.0, 1e39]), np.zeros(2, np.float32)),
        (np.array([1.0, 1e39]), np.zeros(2, ml_dtypes.bfloat16)),
        (np.array([1, 1e39j]), torch.zeros(2, dtype=torch.complex64)),
        (np.array([1, 2**63], np.uint64), np.zeros(2, np.int64)),
        (np.append(np.zeros(2**22, np.int16), np.int16(200)), np.zeros(2**22 + 1, np.int8)),
    ],
)
def test_a_cast_that_would_overflow_is_refused(pair, source, target):
    refuses(pair, {"w": source}, {"w": target}, r"into\['w'\] .* cannot hold")
    assert float(target[0].real) == 0


def test_text_is_not_cut_short(pair):
    refuses(pair, np.array(["longer"]), np.array(["tiny"]), "dtype")


NUMBERS = [-np.inf, -2.5, 0.0, 448.0]


@pytest.mark.parametrize(
    "source",
    [
        np.array(NUMBERS),
        np.array(NUMBERS, ">f4"),
        torch.tensor(NUMBERS, dtype=torch.bfloat16),
        torch.nn.Parameter(torch.tensor(NUMBERS)),
    ],
)
def test_floats_that_fit_are_converted_between_all_libraries(pair, source):
    target = [
        np.ones(4, np.float16),
        np.ones(4, ml_dtypes.bfloat16),
        torch.ones(4, dtype=torch.float16),
        torch.ones(4, dtype=torch.float64),
    ]
    fills(pair, [source] * 4, target)
    assert [[float(number) for number in each] for each in target] == [NUMBERS] * 4


def test_a_long_array_is_converted_in_full(pair):
    source, target = np.arange(6_000_000).reshape(1, 2, -1), torch.zeros(1, 2, 3_000_000).int()
    fills(pair, source, target)
    assert np.array_equal(target.numpy(), source)


def views(library):
    memory = library.zeros((2, 2))
    return memory, {"whole": memory, "row": memory[1], "transposed": memory.T}


@pytest.mark.parametrize("library", [np, torch])
def test_overlapping_views_are_filled_only_if_the_weights_agree(pair, library):
    memory, target = views(library)
    whole = np.array([[1.0, 2.0], [np.nan, 4.0]])
    agreeing = {"whole": whole, "row": whole[1], "transposed": whole.T}
    for name in ("row", "transposed"):
        refuses(pair, {**agreeing, name: agreeing[name] + 1}, target, "shares its memory")
        assert not memory.any()
    fills(pair, agreeing, target)
    assert np.array_equal(memory, whole, equal_nan=True)


def test_views_that_only_interleave_are_independent(pair):
    memory = torch.zeros(2, 2)
    fills(pair, [torch.ones(2), np.full(2, 2.0)], [memory[:, 0], memory.numpy()[:, 1]])
    assert memory.tolist() == [[1, 2], [1, 2]]


def test_an_array_and_a_tensor_on_one_memory_count_as_tied(pair):
    tensor = torch.zeros(2)
    refuses(pair, [np.ones(2), np.full(2, 2.0)], [tensor, tensor.numpy()], r"\[0\] .*into\[1\]")


def test_windows_that_overlap_each_other_are_checked(pair):
    memory = torch.zeros(3)
    refuses(pair, torch.tensor([[1.0, 2.0], [9.0, 3.0]]), memory.unfold(0, 2, 1), "itself")
    fills(pair, torch.tensor([[1.0, 2.0], [2.0, 3.0]]), memory.unfold(0, 2, 1))
    assert memory.tolist() == [1, 2, 3]


def fill_shards(pipe, url, name, rank, store):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    placements = [Shard(0), Shard(1), Replicate(), _StridedShard(1, split_factor=2)]
    tensors = [distribute_tensor(torch.zeros(3, 8), mesh, [each]) for each in placements]
    layer = fully_shard(torch.nn.Linear(8, 3, bias=False), mesh=mesh)
    with torch.no_grad():
        layer(torch.ones(8))  # which leaves the gathered weights in the module
    with rt.connect(url, name) as run:
        weights = rt.Weights(run)
        partial = DTensor.from_local(torch.zeros(3, 8), mesh, [Partial()])
        with pytest.raises(ValueError, match=r"into\[0\]\[3\] .*Partial|P\(sum\)"):
            weights.latest(into=[[*tensors[:3], partial], layer])
        assert not tensors[0].to_local().any()
        weights.latest(into=[tensors, layer])
    pipe.send(([each.to_local().tolist() for each in tensors], layer(torch.ones(8)).tolist()))
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public since torch 2.6")
def test_each_rank_fills_its_own_shards(server, run_name, trainer, spawn, tmp_path):
    whole = torch.arange(24.0).reshape(3, 8)
    trainer.publish([[whole] * 4, {"weight": whole}])
    arguments = server.url, run_name
    ranks = [
        spawn(fill_shards, *arguments, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
        for rank in range(2)
    ]
    shards = [
        [whole[:2], whole[:, :4], whole, whole[:, [0, 1, 4, 5]]],
        [whole[2:], whole[:, 4:], whole, whole[:, [2, 3, 6, 7]]],
    ]
    for rank, expected in zip(ranks, shards, strict=True):
        assert rank.receive() == ([each.tolist() for each in expected], whole.sum(1).tolist())
