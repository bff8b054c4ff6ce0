"""Weights of a model that is built differently, or quantized differently, are refused."""

import numpy as np
import pytest

from tests.weights.support import fills, refuses
from tests.weights.test_into_modules import EITHER_WAY, hooked

torch = pytest.importorskip("torch")
ml_dtypes = pytest.importorskip("ml_dtypes")
nn = torch.nn
FLOAT8 = torch.float8_e4m3fn


def with_adapters(*layers):
    model = nn.ModuleDict({name: nn.ModuleDict({"base": nn.Linear(2, 2)}) for name in "qkv"})
    for name in layers:
        model[name]["adapter"] = nn.Linear(2, 2)
    return model


def adapters_of(model):
    return {name: each for name, each in model.state_dict().items() if "adapter" in name}


def values(model):
    return {name: each.tolist() for name, each in model.state_dict().items()}


@EITHER_WAY
def test_adapters_that_the_target_lacks_are_not_skipped(pair, prepare):
    trained, policy = adapters_of(with_adapters("q", "k", "v")), prepare(with_adapters("q", "v"))
    before = values(policy)
    refuses(pair, trained, policy, r"only they have \['k\.adapter", strict=False)
    assert values(policy) == before


@EITHER_WAY
def test_a_target_that_is_a_part_of_the_weights_is_filled(pair, prepare):
    model, actor = with_adapters("q"), prepare(nn.ModuleDict({"k": with_adapters()["k"]}))
    fills(pair, model.state_dict(), actor, strict=False)
    assert values(actor["k"]) == values(model["k"])


def test_names_left_over_by_a_modules_own_loading_count_for_the_whole_target(pair):
    source = {"actor": with_adapters("q").state_dict()}
    target = {"actor": hooked(with_adapters()), "normaliser": np.zeros(1)}
    before = values(target["actor"])
    refuses(pair, source, target, r"'normaliser'.*'q\.adapter", strict=False)
    assert values(target["actor"]) == before


def test_no_error_advises_skipping_names(pair):
    error = refuses(pair, with_adapters("q").state_dict(), with_adapters(), r"q\.adapter")
    assert "strict" not in str(error)


def layer(weight, **buffers):
    module = nn.Module()
    for name, each in {"weight": weight, **buffers}.items():
        module.register_buffer(name, each)
    return module


class Subclass(torch.Tensor):
    pass


class Agent:
    def __init__(self, weight):
        self.layer = layer(weight)

    def state_dict(self):
        return self.layer.state_dict()

    def load_state_dict(self, state):
        self.layer.load_state_dict(state)


HOLDERS = {
    "dict": lambda weight: {"weight": weight},
    "module": layer,
    "hooked": lambda weight: hooked(layer(weight)),
    "subclass": lambda weight: hooked(layer(weight.as_subclass(Subclass))),
    "stateful": Agent,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_small_float_is_never_cast(pair, holder):
    for theirs, ours in [
        (FLOAT8, torch.float32),
        (torch.bfloat16, FLOAT8),
        (FLOAT8, torch.float8_e5m2),
        (torch.uint8, FLOAT8),
    ]:
        weight = torch.zeros(2).to(ours)
        source, target = {"weight": torch.ones(2).to(theirs)}, HOLDERS[holder](weight)
        refuses(pair, source, target, "8 bits or fewer is never cast")
        assert weight.float().tolist() == [0, 0]


def test_the_same_small_float_goes_between_libraries_bit_for_bit(pair):
    bits = np.array([0, 1, 0x38, 0x7E, 0x80, 0xFE], np.uint8)
    array, tensor = bits.view(ml_dtypes.float8_e4m3fn), torch.tensor(bits).view(FLOAT8)
    target = [torch.zeros(6).to(FLOAT8), np.zeros(6, array.dtype), np.zeros(6, array.dtype)]
    fills(pair, [array, tensor, array], target)
    assert target[0].view(torch.uint8).tolist() == bits.tolist()
    assert [each.view(np.uint8).tolist() for each in target[1:]] == [bits.tolist()] * 2
    for other in (np.float32, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn):
        refuses(pair, [array], [np.zeros(6, other)], "8 bits or fewer")


@EITHER_WAY
def test_integer_codes_are_not_taken_without_their_scale(pair, prepare):
    scaled = layer(torch.tensor([127, -64], dtype=torch.int8), scale=torch.tensor(0.01))
    policy = prepare(layer(torch.zeros(2)))
    refuses(pair, scaled.state_dict(), policy, "ignore their scale", strict=False)
    assert policy.weight.tolist() == [0, 0]


@pytest.mark.parametrize("holder", ["dict", "module", "hooked", "stateful"])
def test_bytes_are_cast_to_floats_when_none_of_the_weights_is_skipped(pair, holder):
    source, weight = {"weight": torch.ones(2, dtype=torch.uint8)}, torch.zeros(2)
    fills(pair, source, HOLDERS[holder](weight), strict=False)
    assert weight.tolist() == [1, 1]
    target = {"part": HOLDERS[holder](weight.zero_()), "other": np.zeros(1)}
    fills(pair, {"part": source}, target, strict=False)
    assert weight.tolist() == [1, 1]


class Lenient:
    """It loads whichever names fit, as wrappers for adapters do."""

    def __init__(self):
        self.net, self.visits = nn.Linear(2, 2), {"start": 1}
        self.optimizer = torch.optim.Adam(self.net.parameters())

    def state_dict(self):
        nets, optimizer = [self.net.state_dict()], self.optimizer.state_dict()
        return {"nets": nets, "visits": self.visits, "optimizer": optimizer}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["nets"][0], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.visits = state["visits"]


@pytest.mark.parametrize("strict", [True, False])
def test_names_and_dtypes_are_checked_deep_inside_an_objects_state(pair, strict):
    agent, ones = Lenient(), torch.ones(2, 2)
    before = values(agent.net)
    for net, cause in [
        ({"lora_A.weight": ones}, r"\['nets'\]\[0\].*lora_A"),
        ({"bias": ones[0], "lora_A.weight": ones}, "'weight'.*lora_A"),
        ({"weight": ones.to(torch.int8), "bias": ones[0], "scale": ones}, "ignore their scale"),
    ]:
        refuses(pair, Lenient().state_dict() | {"nets": [net]}, agent, cause, strict=strict)
        assert values(agent.net) == before


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", ["bias", "module.bias"])
def test_an_object_takes_a_part_of_its_tensors_and_other_keys_of_plain_data(pair, strict, name):
    agent = Lenient()
    agent.net(torch.ones(2)).sum().backward()
    agent.optimizer.step()
    state = Lenient().state_dict() | {"nets": [{name: torch.ones(2)}], "visits": {"goal": 2}}
    fills(pair, state, agent, strict=strict)
    assert agent.net.bias.tolist() == [1, 1] and agent.visits == {"goal": 2}
    assert not agent.optimizer.state
