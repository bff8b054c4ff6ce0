"""A real FSDP2 trainer of two ranks."""

import pytest
import torch

import rl_transport as rt
from tests.weights.models import PATIENCE


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(501, 64), torch.nn.Linear(64, 1), torch.nn.BatchNorm1d(1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(1, 64), torch.nn.Linear(64, 501))
    model[4].weight = model[0].weight
    return model


def sharded_rank(pipe, url, name, rank, store):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model, copy = (fully_shard(network(), mesh=mesh) for _ in range(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def whole(state):
        return {
            key: getattr(each, "full_tensor", each.clone)().tolist() for key, each in state.items()
        }

    with rt.connect(url, name) as run:
        weights = rt.Weights(run, rank=rank, world_size=2, delta=True, via="redis")
        for is_streamed in (False, True, False):
            model(torch.arange(8)).sum().backward()
            optimizer.step()
            state = model.state_dict()
            weights.publish(iter(state.items()) if is_streamed else state, timeout=PATIENCE)
            weights.latest(into=copy)
            assert whole(copy.state_dict()) == whole(state)
            pipe.send(whole(state))
            pipe.recv()
        matrix = torch.arange(35.0).reshape(5, 7)
        laid_out = [distribute_tensor(matrix, mesh, [each]) for each in (Shard(1), Replicate())]
        weights.publish(
            {"parts": laid_out, "one row": distribute_tensor(matrix[:1], mesh, [Shard(0)])}
        )
        errors = []
        partial = type(laid_out[0]).from_local(matrix, mesh, [Partial()])
        for value in ({"w": laid_out[0]} if rank else {}, {"w": partial}):
            try:
                weights.publish(value, timeout=PATIENCE)
            except (ValueError, rt.WorkerFailed) as error:
                errors.append(str(error))
        pipe.send(errors)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from PyTorch 2.6")
def test_fsdp2_publishes_its_state_dict_as_it_is(server, run_name, spawn, worker, tmp_path):
    arguments, policy = (server.url, run_name), network()
    ranks = [
        spawn(sharded_rank, *arguments, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
        for rank in range(2)
    ]
    for version in (1, 2, 3):
        expected, _ = (rank.receive() for rank in ranks)
        assert worker.poll(into=policy).version == version
        assert {key: each.tolist() for key, each in policy.state_dict().items()} == expected
        with worker.open() as opened:
            assert [(key, each.tolist()) for key, each in opened.tensors()] == [*expected.items()]
        for rank in ranks:
            rank.send()
    for rank in ranks:
        incomplete, partial = rank.receive()
        assert "lack some of its elements" in incomplete and "redistribute" in partial
    value, matrix = worker.poll().value, torch.arange(35.0).reshape(5, 7)
    assert all(torch.equal(each, matrix) for each in value["parts"])
    assert torch.equal(value["one row"], matrix[:1])
