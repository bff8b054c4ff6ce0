"""FSDP2 together with tensor parallelism, on real meshes of six ranks and sizes that divide badly.

The right values are those of the model before it was sharded, and each rank's right shard is the
one that torch gave it.
"""

import multiprocessing
import traceback

import pytest
import torch
from torch import nn

import rl_transport as rt
from tests.weights.models import PATIENCE

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 refuses uneven rows")

RANKS = 6
LAYOUTS = {  # the sizes of the mesh's axes: pipeline stages, replicas, FSDP and tensor parallelism
    "3 x 2": (1, 1, 3, 2),
    "2 x 3": (1, 1, 2, 3),
    "hybrid": (1, 3, 2, 1),
    "replicas of tensor parallelism": (1, 2, 1, 3),
    "stages": (3, 1, 2, 1),
}
COLUMNS = {f"{rows} rows": rows for rows in (7, 11, 13, 25, 36, 50_257)}


def network():
    """No two of its elements are equal."""
    layers = {name: nn.Linear(2, rows) for name, rows in COLUMNS.items()}
    layers |= {"rowwise": nn.Linear(13, 5), "packed": nn.Linear(2, 36, bias=False)}
    layers |= {"norm": nn.LayerNorm(7), "head": nn.Linear(7, 1)}  # outside the plan
    model = nn.ModuleDict({name: nn.Sequential(layer) for name, layer in layers.items()})
    count = sum(each.numel() for each in model.parameters())
    for each in model.parameters():
        each.data = torch.arange(count, count + each.numel()).float().view(each.shape)
        count += each.numel()
    return model


def sharded(layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, parallel
    from torch.distributed.tensor.placement_types import _StridedShard

    stages, replicas, _, ways = sizes = LAYOUTS[layout]
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "replica", "dp", "tp"))
    model = network()
    if ways > 1:
        plan = {f"{name}.0": parallel.ColwiseParallel() for name in COLUMNS}
        plan["rowwise.0"] = parallel.RowwiseParallel()
        parallel.parallelize_module(model, mesh["tp"], plan)
        # Two matrices in one, of which each rank has a share of both.
        packed = model["packed"][0]
        share = packed.weight.data.view(2, ways, -1, 2)[:, mesh.get_local_rank("tp")].reshape(-1, 2)
        strided = [_StridedShard(0, split_factor=2)]
        packed.weight = nn.Parameter(DTensor.from_local(share, mesh["tp"], strided))
    for index, name in enumerate(list(model)):
        if index % stages == mesh.get_local_rank("pp"):
            fully_shard(model[name], mesh=mesh["replica", "dp"] if replicas > 1 else mesh["dp"])
        else:
            del model[name]
    return model, mesh


def publish_and_fill(run, layout, rank):
    model, _ = sharded(layout)
    weights = rt.Weights(run, layout, rank=rank, world_size=RANKS, delta=True, via="redis")
    state = model.state_dict()
    weights.publish(state, timeout=PATIENCE)
    weights.publish(((name, -each) for name, each in state.items()), timeout=PATIENCE)

    shards = {name: each.to_local() for name, each in state.items()}
    right = {name: each.clone() for name, each in shards.items()}
    for each in shards.values():
        each.zero_()
    rt.Weights(run, "whole").latest(into=model, strict=LAYOUTS[layout][0] == 1, timeout=PATIENCE)
    return [name for name in right if not torch.equal(shards[name], right[name])]


def publish_replicas_that_differ(run, rank):
    model, mesh = sharded("3 x 2")
    state = model.state_dict()
    state["norm.0.bias"].to_local().add_(mesh.get_local_rank("tp"))
    with pytest.raises(ValueError, match=r"norm\.0\.bias.* differs between ranks 0 and 1"):
        rt.Weights(run, "differs", rank=rank, world_size=RANKS).publish(state, timeout=PATIENCE)


def be_a_rank(results, url, name, rank, store):
    try:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
        with rt.connect(url, name) as run:
            wrong = {layout: publish_and_fill(run, layout, rank) for layout in LAYOUTS}
            publish_replicas_that_differ(run, rank)
        results.put(wrong)
    except BaseException:
        results.put(traceback.format_exc())


def start_ranks(pipe, url, name, store):
    """They are forked, so that torch is imported only once."""
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel  # noqa: F401

    multiprocessing.current_process().daemon = False
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [
        context.Process(target=be_a_rank, args=(results, url, name, rank, store))
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    try:
        found = [results.get()]
        while len(found) < RANKS and isinstance(found[-1], dict):
            found.append(results.get())
    finally:
        for rank in ranks:
            rank.kill()
    pipe.send(found)


def test_each_rank_publishes_and_fills_its_own_rows(server, run_name, join, spawn, tmp_path):
    run, whole = join(), network().state_dict()
    rt.Weights(run, "whole", via="redis").publish(whole)
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = spawn(start_ranks, server.url, run_name, tmp_path / "store", **environment)
    found = ranks.receive()
    assert found == [{layout: [] for layout in LAYOUTS}] * RANKS, found[-1]
    for layout in LAYOUTS:
        for version, sign in ((1, 1), (2, -1)):
            value = rt.Weights(run, layout).get(version).value
            assert value.keys() == whole.keys()
            assert [
                name for name in whole if not torch.equal(value[name], sign * whole[name])
            ] == []
    assert rt.Weights(run, "differs").versions() == []
