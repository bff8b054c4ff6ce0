"""What the codec promises, seen from a publisher and a fetcher."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._payload.record import Labels, pack_record
from tests.codec.compare import fingerprint, frame_of

CARRIERS = ["inline", "redis", "shm"]


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("lengths", [[5, 9], [7, 7], [7]])
def test_equal_lengths_do_not_change_the_container(join, lengths):
    run = join()
    ragged = [np.ones((4, length), np.float32) for length in lengths]
    rt.RolloutPublisher(run, 0, 1).store({"obs": ragged})
    (value,) = rt.TrainerFetcher(run).fetch([0], timeout=20).values
    assert fingerprint(value) == fingerprint({"obs": ragged})


@pytest.mark.core
@pytest.mark.parametrize("via", CARRIERS)
def test_every_bit_pattern_survives_every_carrier(join, via):
    patterns = np.arange(2**16, dtype=np.uint16)  # NaNs of every kind and -0 are among them
    bits = torch.from_numpy(patterns)
    value = {
        "bfloat16": bits.view(torch.bfloat16),
        "float8": [bits[:256].view(torch.float8_e4m3fn), bits[:256].view(torch.float8_e5m2)],
        "bool": [torch.tensor([True, False]), patterns[:9] > 3],
        "uint16": [bits[::255], patterns[::255]],
        "float16": patterns.view(np.float16),
        "floats": [float("nan"), -0.0, np.float32(-0.0)],
    }
    fetcher = rt.TrainerFetcher(join())
    with rt.RolloutPublisher(join(), 0, 1, via=via) as publisher:
        publisher.store(value)
        publisher.store(value, confirm=False)
    for copy in (True, False):
        for item in fetcher.fetch([0, 1], copy=copy, timeout=20):
            assert item.via == via
            assert fingerprint(item.value) == fingerprint(value)


@pytest.mark.parametrize("damage", ["pickle", "pickle in a record", "cut frame", "cut record"])
def test_a_foreign_entry_is_rejected_and_counted(server, join, run_name, tmp_path, damage):
    run = join()
    publisher, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
    publisher.store("to be replaced")
    pickled, frame = pickle.dumps(Touch(tmp_path / "ran")), bytes(frame_of(np.ones(50)))
    record = {
        "pickle": pickled,
        "pickle in a record": pack_record(Labels(), pickled),
        "cut frame": pack_record(Labels(), frame[:-8]),
        "cut record": pack_record(Labels(), frame)[:-8],
    }[damage]
    (bundles,) = server.client.keys(f"*{run_name}*:sent")
    (field,) = [field for field in server.client.hkeys(bundles) if field.startswith(b"r")]
    server.client.hset(bundles, field, record)
    publisher.store("good", number=1)

    with pytest.raises(rt.CodecError, match="episode 0"):
        fetcher.fetch([0], timeout=20)
    assert fetcher.stats()["dropped_corrupt"] == 1
    assert fetcher.fetch([1], timeout=20).values == ["good"]
    assert publisher.wanted() == [0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.core
@pytest.mark.parametrize("confirm", [True, False])
def test_a_refused_value_names_its_field_and_uses_no_number(join, confirm):
    publisher = rt.RolloutPublisher(join(), 0, 1)
    with pytest.raises(rt.CodecError, match=r"value\['info'\]\['env'\].*Touch.*allow_pickle"):
        publisher.store({"info": {"env": Touch(None)}}, confirm=confirm)
    assert publisher.store("good", confirm=confirm) == 0


def test_a_pickle_is_loaded_only_by_a_reader_that_allows_it(join, tmp_path):
    rt.RolloutPublisher(join(allow_pickle=True), 0, 1).store([{1, 2}, Touch(tmp_path / "ran")])
    with pytest.raises(rt.CodecError, match="allow_pickle=True"):
        rt.TrainerFetcher(join()).fetch([0], timeout=20)
    assert not (tmp_path / "ran").exists()

    assert rt.TrainerFetcher(join(allow_pickle=True)).fetch([0], timeout=20).values[0][0] == {1, 2}
    assert (tmp_path / "ran").exists()
