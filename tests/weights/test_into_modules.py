"""After a read, a module computes what the trainer's does, or else what it did before."""

import asyncio
import copy
import dataclasses

import pytest

from rl_transport import aio
from tests.weights.support import fills, refuses

torch = pytest.importorskip("torch")
nn = torch.nn
INPUT = torch.linspace(-1, 1, 12).reshape(4, 3)


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def output(module):
    return module(INPUT).tolist()


class Wrapped(nn.Module):
    """Names its entries as DistributedDataParallel does."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def compiled(module):
    return torch.compile(module, backend="eager")


def compiled_inside(module):
    return nn.Sequential(module[0], module[1], compiled(module[2]))


WRAPPERS = [lambda module: module, Wrapped, lambda m: compiled(Wrapped(compiled_inside(m)))]


@pytest.mark.parametrize("theirs", WRAPPERS)
@pytest.mark.parametrize("ours", WRAPPERS)
def test_wrappers_are_matched_on_either_side(pair, theirs, ours):
    model, policy, as_dict = network(), network(), network()
    fills(pair, theirs(model).state_dict(), ours(policy))
    fills(pair, theirs(model).state_dict(), ours(as_dict).state_dict())
    assert output(policy) == output(as_dict) == output(model)


def test_a_part_that_is_really_called_module_is_not_mistaken(pair):
    def make():
        outer = nn.Linear(3, 3)
        outer.module = nn.Linear(3, 3)
        return outer

    model, policy = make(), make()
    fills(pair, Wrapped(model).state_dict(), policy)
    assert (output(policy), output(policy.module)) == (output(model), output(model.module))


def hooked(module):
    module.register_load_state_dict_post_hook(lambda module, keys: None)
    return module


EITHER_WAY = pytest.mark.parametrize("prepare", [lambda m: m, hooked], ids=["plain", "hooked"])


@EITHER_WAY
def test_without_strict_a_part_of_a_module_is_filled(pair, prepare):
    model, policy = network(), prepare(network())
    expected = nn.Sequential(copy.deepcopy(policy[0]), nn.Tanh(), model[2])
    adapter = {"2.weight": model[2].weight, "2.bias": model[2].bias}
    before = output(policy)
    refuses(pair, adapter, policy, r"0\.weight")
    refuses(
        pair, {"critic": torch.ones(1)}, policy, "only they have|no name in common", strict=False
    )
    refuses(pair, {}, policy, "no name in common", strict=False)
    refuses(pair, {**adapter, "0.bias": torch.ones(4)}, policy, r"0\.bias", strict=False)
    assert output(policy) == before
    fills(pair, adapter, policy, strict=False)
    assert output(policy) == output(expected)


def test_the_awaited_reads_take_strict(pair):
    trainer, worker = pair
    policy = network()

    async def read():
        for fill, method in enumerate([aio.wrap(worker).latest, aio.wrap(worker).poll]):
            trainer.publish({"2.bias": torch.full((3,), fill)})
            await method(into=policy, strict=False)
            assert policy[2].bias.tolist() == [fill] * 3

    asyncio.run(read())


def tied():
    module = network()
    module[2].weight = module[0].weight
    return module


@EITHER_WAY
def test_a_tied_target_takes_only_tied_weights(pair, prepare):
    policy = prepare(tied())
    before = output(policy)
    refuses(pair, network().state_dict(), policy, r"'0\.weight'\] shares .*'2\.weight'")
    assert output(policy) == before
    for publish in (nn.Module.state_dict, lambda module: dict(module.named_parameters())):
        model = tied()
        fills(pair, publish(model), policy)
        assert output(policy) == output(model)
    assert policy[2].weight is policy[0].weight


@EITHER_WAY
def test_a_module_from_inference_mode_is_filled(pair, prepare):
    model, policy = network(), prepare(network())
    with torch.inference_mode():
        policy[2] = nn.Linear(3, 3)
    fills(pair, model.state_dict(), policy)
    with torch.no_grad():
        assert output(policy) == output(model)
    assert not policy[0].weight.is_inference()


@EITHER_WAY
@pytest.mark.parametrize("cause", ["meta device", "cannot hold"])
def test_one_layer_that_would_lose_its_weights_stops_all(pair, prepare, cause):
    model, policy = network(), prepare(network())
    model[2].bias.data[0] = 1e6
    policy[2].to("meta" if cause == "meta device" else torch.float16)
    before = output(policy[0])
    refuses(pair, model.state_dict(), policy, rf"into\['2\.\w+'\] .*{cause}")
    assert output(policy[0]) == before


def test_a_lazy_module_takes_its_shapes_or_stays_lazy(pair):
    model = network()
    policy = nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.Linear(3, 3))
    refuses(pair, {**model.state_dict(), "2.bias": torch.ones(9)}, policy, r"2\.bias")
    assert policy[0].has_uninitialized_params()
    fills(pair, model.state_dict(), policy)
    assert output(policy) == output(model)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module_is_filled_also_while_it_caches(pair, name):
    model, policy = network(), network()
    for module in (model, policy):
        getattr(nn.utils.parametrizations, name)(module[0])
        module.eval()
    expected = output(model)
    refuses(pair, network().state_dict(), policy, r"0\.(parametrizations\.)?weight")
    with nn.utils.parametrize.cached():
        output(policy)
        fills(pair, model.state_dict(), policy)
        assert output(policy) == expected


def test_autocast_does_not_go_on_with_the_old_weights(pair):
    model, policy = network(), network()
    with torch.autocast("cpu", torch.bfloat16):
        expected, _ = output(model), output(policy)
        fills(pair, model.state_dict(), policy)
        assert output(policy) == expected


@EITHER_WAY
def test_a_buffer_that_is_not_persistent_is_filled_if_it_was_sent(pair, prepare):
    model, policy = network(), prepare(network())
    policy[0].register_buffer("scale", torch.zeros(1), persistent=False)
    fills(pair, model.state_dict(), policy)
    assert policy[0].scale.item() == 0
    fills(pair, {**model.state_dict(), "0.scale": torch.ones(1)}, policy)
    assert (policy[0].scale.item(), output(policy)) == (1, output(model))


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(3, 3)
        self.settings = {"scale": scale}

    def forward(self, x):
        return super().forward(x) * self.settings["scale"]

    def get_extra_state(self):
        return dict(self.settings)

    def set_extra_state(self, state):
        self.settings.update(state)
        if state["scale"] < 0:
            raise KeyError("negative")


def test_extra_state_is_loaded_or_everything_is_taken_back(pair):
    policy, neighbour = nn.Sequential(nn.Linear(3, 3), Scaled(1)), torch.zeros(1)
    before, target = output(policy), {"first": neighbour, "policy": policy}
    bad, good = (nn.Sequential(nn.Linear(3, 3), Scaled(scale)) for scale in (-1, 5))
    refuses(pair, {"first": torch.ones(1), "policy": bad.state_dict()}, target, "policy.*negative")
    assert (output(policy), neighbour.item()) == (before, 0)
    fills(pair, {"first": torch.ones(1), "policy": Wrapped(good).state_dict()}, target)
    assert (output(policy), neighbour.item()) == (output(good), 1)


def test_hooks_run_and_may_rename(pair):
    def rename(module, state, *details):
        state["0.weight"] = state.pop("old").T

    model, policy = network(), network()
    policy._register_load_state_dict_pre_hook(rename, with_module=True)
    state = model.state_dict()
    state["old"] = state.pop("0.weight").T
    fills(pair, state, policy)
    assert output(policy) == output(model)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_hook_that_always_fails_changes_nothing(pair, error):
    def fail(module, keys):
        module[0].bias = nn.Parameter(torch.ones(3))
        raise next(errors, RuntimeError)

    errors = iter([error])
    trainer, worker = pair
    first, policy = hooked(network()), network()
    policy.register_load_state_dict_post_hook(fail)
    before, bias = (output(first), output(policy)), policy[0].bias
    trainer.publish([network().state_dict()] * 2)
    with pytest.raises(ValueError if error is RuntimeError else error):
        worker.poll(into=[first, policy])
    assert (output(first), output(policy)) == before
    assert policy[0].bias is bias


def test_a_scripted_module_is_filled(pair):
    model, policy = network(), torch.jit.script(network())
    fills(pair, model.state_dict(), policy)
    assert output(policy) == output(model)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_module_is_filled(join):
    import rl_transport as rt

    pair = [rt.Weights(join(allow_pickle=True)) for _ in range(2)]
    model, policy = (torch.ao.quantization.quantize_dynamic(network()) for _ in range(2))
    before, state = output(policy), model.state_dict()
    refuses(pair, {**state, "surplus": torch.ones(1)}, policy, "surplus")
    assert output(policy) == before
    fills(pair, state, policy)
    assert output(policy) == output(model)


def train(model, optimizer):
    optimizer.zero_grad()
    model(INPUT[:, : model.in_features]).square().sum().backward()
    optimizer.step()


def test_an_optimizer_goes_on_as_the_trainers_does(pair):
    model, policy, narrow = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(2, 3)
    theirs, ours, other = (torch.optim.Adam(m.parameters()) for m in (model, policy, narrow))
    theirs.param_groups[0]["lr"] = 0.5
    train(model, theirs)
    train(narrow, other)
    target = {"model": policy, "optimizer": ours}
    source = {"model": model.state_dict(), "optimizer": other.state_dict()}
    refuses(pair, source, target, r"into\['optimizer'\]\['state'\]\[0\] .*shape")
    assert not ours.state
    fills(pair, {**source, "optimizer": theirs.state_dict()}, target)
    train(model, theirs)
    train(policy, ours)
    assert output(policy) == output(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_part_reaches_the_hooks_that_rename_it(pair):
    source = nn.utils.weight_norm(nn.Linear(3, 3))
    target = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    fills(pair, source.state_dict(), target, strict=False)
    assert torch.allclose(target(INPUT), source(INPUT))


def test_a_batch_norm_needs_no_count_of_batches(pair):
    source, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    source(INPUT)
    state = source.state_dict()
    del state["num_batches_tracked"]
    fills(pair, state, target)
    assert output(target.eval()) == output(source.eval())


def test_a_dense_target_refuses_a_lazy_stack_whose_members_differ(pair):
    tensordict = pytest.importorskip("tensordict")
    members = [{"a": torch.ones(1), "b": torch.ones(1)}, {"a": torch.ones(1)}]
    source = tensordict.lazy_stack(list(map(tensordict.TensorDict, members)))
    refuses(pair, source, tensordict.TensorDict({"a": torch.zeros(2, 1)}, [2]), "members differ")


@dataclasses.dataclass
class Scale:
    variance: float

    def __post_init__(self):
        self.deviation = self.variance**0.5


def test_what_a_dataclass_derives_is_filled_too(pair):
    assert fills(pair, Scale(9.0), Scale(1.0)).deviation == 3.0
