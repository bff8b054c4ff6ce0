import pytest

import rl_transport as rt
from rl_transport._objects.weights import assembling, cutting, publishing
from rl_transport._objects.weights.cutting import estimated_size
from tests.weights.models import PIECE


@pytest.fixture
def trainer(join):
    return rt.Weights(join())


@pytest.fixture
def worker(join):
    return rt.Weights(join())


@pytest.fixture
def piece_bytes(monkeypatch):
    """Makes small values travel as large ones do, in this process."""

    def shrink(size):
        monkeypatch.setattr(publishing, "_LARGE_BYTES", 0)
        monkeypatch.setattr(cutting, "_ALONE_BYTES", size // 4)
        for module in (cutting, assembling):
            monkeypatch.setattr(module, "PIECE_BYTES", size)

    return shrink


@pytest.fixture(params=["one record", "pieces"])
def pair(request, trainer, worker, piece_bytes):
    """Filling must work alike if the elements of most tensors lie in several pieces."""

    def publish_in_pieces(value, publish=trainer.publish):
        piece_bytes(max(16, estimated_size(value) // 8))
        return publish(value)

    if request.param == "pieces":
        trainer.publish = publish_in_pieces
    return trainer, worker


@pytest.fixture
def small_pieces(piece_bytes):
    piece_bytes(PIECE)
