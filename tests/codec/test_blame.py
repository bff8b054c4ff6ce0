"""`Damaged` deletes a value for every reader, so only the bytes themselves may cause it."""

import builtins
import contextlib
import gc
import inspect
import itertools
import signal
import sys
from unittest import mock

import msgpack.fallback
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rl_transport as rt
from rl_transport._base.errors import Damaged, Unplaced
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.observe.structure import header_of, structure
from rl_transport._values.codec import decode, encode, header
from rl_transport._values.codec import frame as layout
from tests.codec.compare import frame_of
from tests.codec.frames import format_2, in_format_1, tag, with_header
from tests.codec.test_refusals import SAMPLE

READERS = {
    "decode": lambda frame: decode(frame, allow_pickle=True, device=torch.device("cpu")),
    "loads": lambda frame: rt.loads(bytes(frame), allow_pickle=True),
    "outline": lambda frame: outline(bytes(frame)),
    "structure": lambda frame: structure(header_of(bytes(frame))),
}


@contextlib.contextmanager
def blames_the_reader(match=None):
    with pytest.raises(rt.CodecError, match=match) as raised:
        yield
    assert not isinstance(raised.value, Damaged)


@pytest.mark.parametrize("reader", ["decode", "outline"])
@pytest.mark.parametrize(
    ("tree", "body"),
    [
        ([], b""),
        ([99, 1], b""),
        ([layout.LIST], b""),
        ([layout.BYTES, 1, 2], b"a"),
        ([layout.BYTES, 2], b"a"),
        ([layout.DICT, ["a"], []], b""),
        ([layout.DICT, [[layout.TUPLE, [[layout.LIST, []]]]], [1]], b""),
        ([layout.ARRAY, "|O", []], b""),
        ([layout.ARRAY, [layout.LIST, [[layout.TUPLE, []]]], []], b""),
        ([layout.SCALAR, "<U1", b"\xff" * 4], b""),
        ([layout.TENSOR, 7, [], None], b""),
        ([layout.TENSOR, "uint8", [1], 7], b"a"),
        ([layout.PARAMETER, 1, True], b""),
        ([layout.TEXT, 1], b"\xff"),
        ([layout.BIG_INTEGER, "1"], b""),
        ({"a": 1}, b""),
    ],
    ids=str,
)
def test_bytes_that_no_writer_produces_are_damaged(reader, tree, body):
    with pytest.raises(Damaged):
        READERS[reader](with_header(tree, body))


@pytest.mark.parametrize("value", [SAMPLE, {"plain": 1}], ids=["buffers", "plain"])
@pytest.mark.parametrize("write", [frame_of, in_format_1])
@pytest.mark.parametrize("reader", ["decode", "loads", "outline"])
def test_a_frame_that_is_cut_anywhere_is_damaged(reader, write, value):
    frame = write(value)
    for length in range(len(frame)):
        with pytest.raises(Damaged):
            READERS[reader](frame[:length])


@pytest.mark.parametrize("reader", READERS)
def test_a_later_format_is_not_damaged(reader):
    frame = frame_of(1)
    frame[3] += 1
    with blames_the_reader("format"):
        READERS[reader](frame)


@pytest.mark.parametrize("reader", ["decode", "structure"])
def test_a_dtype_that_this_numpy_lacks_is_not_damaged(reader):
    with blames_the_reader("f32"):
        READERS[reader](with_header([layout.ARRAY, "<f32", [1]], bytes(32)))
    with blames_the_reader("f32"):
        READERS[reader](format_2([tag(layout.ARRAY), "<f32", [1]], bytes(32)))


@pytest.mark.parametrize("reader", ["decode", "outline"])
def test_a_dtype_that_this_torch_lacks_is_not_damaged(reader):
    with blames_the_reader("float6_x4"):
        READERS[reader](with_header([layout.TENSOR, "float6_x4", [1], None], bytes(3)))
    with blames_the_reader("float6_x4"):
        READERS[reader](format_2([tag(layout.TENSOR), "float6_x4", [1], None], bytes(3)))


@pytest.mark.parametrize("error", [ImportError, OSError, ValueError, AttributeError])
@pytest.mark.parametrize("package", ["torch", "tensordict"])
def test_a_package_that_fails_to_import_is_named(monkeypatch, package, error):
    class Broken:
        def find_spec(self, name, *arguments):
            if name == package:
                raise error("libcudnn is missing")

    frame = frame_of(TensorDict({"a": torch.ones(2)}, [2]))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, package)
        patch.setattr(sys, "meta_path", [Broken(), *sys.meta_path])
        with blames_the_reader(f"{package}.*libcudnn is missing"):
            decode(frame)


@pytest.mark.parametrize("module", [builtins, mock.Mock()], ids=["builtins", "mock"])
def test_another_module_with_the_name_of_torch_is_no_damage(monkeypatch, module):
    frame = frame_of(torch.ones(2))
    with monkeypatch.context() as patch, blames_the_reader():
        patch.setitem(sys.modules, "torch", module)
        decode(frame)


@pytest.mark.parametrize("error", [ValueError, TypeError, OverflowError])
def test_a_class_whose_methods_raise_is_no_damage(error):
    class Key:
        def __hash__(self):
            raise error("not here")

    rt.register_type(Key, "tests.Key", lambda key: None, lambda state: Key())
    with blames_the_reader("not here"):
        decode(format_2(b"\x81" + msgpack.packb([tag(layout.REGISTERED), "tests.Key", 0]) + b"\0"))


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError, torch.cuda.DeferredCudaCallError])
def test_a_device_that_fails_leaves_the_value_unplaced(monkeypatch, error):
    def fail(tensor, device):
        raise error("the GPU is not well")

    monkeypatch.setattr(torch.Tensor, "to", fail)
    with pytest.raises(Unplaced, match=r"cannot put a tensor on cuda.*not well"):
        decode(frame_of(torch.ones(2)), device="cuda")


@pytest.mark.parametrize("has_extension", [True, False])
@pytest.mark.parametrize("write", [frame_of, in_format_1])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_s_deep_stack_is_no_damage(monkeypatch, reader, write, has_extension):
    if not has_extension:
        monkeypatch.setattr(msgpack, "Unpacker", msgpack.fallback.Unpacker)
        monkeypatch.setattr(header, "_unpackb", msgpack.fallback.unpackb)
    value = 1
    for _ in range(90):
        value = [value]
    frame, limit = write(value), sys.getrecursionlimit()
    needs_no_stack = write is frame_of and (
        reader == "loads" or (reader == "decode" and has_extension)
    )
    with contextlib.nullcontext() if needs_no_stack else blames_the_reader("RecursionError"):
        sys.setrecursionlimit(len(inspect.stack(0)) + 80)
        try:
            found = READERS[reader](frame)
        finally:
            sys.setrecursionlimit(limit)
        assert found == value


class Own(Exception):
    pass


@contextlib.contextmanager
def handler_raising(kind):
    def handler(number, frame):
        raise kind("the program's own alarm")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def outcome_of_a_signal_at(call, work):
    """What `work` raises if a signal arrives as its nth Python call starts, and its call count."""
    calls = 0

    def profile(frame, event, argument):
        nonlocal calls
        # Python drops exceptions that are raised while an abandoned generator is closed.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls += 1
            if calls == call:
                signal.raise_signal(signal.SIGUSR1)

    gc.disable()  # Python also drops what is raised in the collector's callbacks
    sys.setprofile(profile)
    try:
        work()
    except Exception as error:
        return error, calls
    finally:
        sys.setprofile(None)
        gc.enable()
    return None, calls


class Pickled:
    def __reduce__(self):
        return make_pickled, ()


def make_pickled():
    return Pickled()


INTERRUPTED = {
    "tags": {**SAMPLE, "pickled": Pickled(), "text": "é" * 2000, "scalar": np.float32(1)},
    "walked": [np.ones(2), (1, "\ud800"), bytes(70_000)],
    "plain": {"reward": np.float32(1), "steps": [196, *[np.int8(1)] * 16, 1]},
    "long and plain": {"reward": np.float32(1), "obs": np.ones(2), "text": "a" * 9000},
    "format 1": {"obs": np.ones(2), "span": SAMPLE[1], "text": "é" * 2000},
}


@pytest.mark.parametrize("kind", [TimeoutError, ValueError, TypeError, Own])
@pytest.mark.parametrize("name", INTERRUPTED)
@pytest.mark.parametrize("step", ["encode", *READERS])
def test_a_signal_handler_s_exception_comes_out_as_itself(step, name, kind):
    value = INTERRUPTED[name]
    frame = in_format_1(value) if name == "format 1" else encode(value, True).to_bytes()

    def work():
        return encode(value, True) if step == "encode" else READERS[step](bytearray(frame))

    with handler_raising(kind):
        for call in itertools.count(1):
            work()  # an encoder that was interrupted is replaced, which takes other calls
            error, calls = outcome_of_a_signal_at(call, work)
            if calls < call:
                break
            assert type(error) is kind
    assert error is None and call > 4


def test_an_exception_that_torch_has_wrapped_comes_out_as_itself(monkeypatch):
    def start_cuda(tensor, device):
        try:
            signal.raise_signal(signal.SIGUSR1)
        except Exception as error:
            raise torch.cuda.DeferredCudaCallError("a call failed lazily") from error

    monkeypatch.setattr(torch.Tensor, "to", start_cuda)
    with handler_raising(Own), pytest.raises(Own):
        decode(frame_of(torch.ones(2)), device="cuda")
