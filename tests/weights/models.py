"""Models for the tests of pieces, small but of several pieces each."""

import numpy as np

from tests.support import eventually

PIECE = 2**18
PATIENCE = 30


def model(seed=0, layers=6, size=PIECE // 2):
    """Its layers are float16, in the range that trained weights have."""
    random = np.random.default_rng(seed)
    return {f"layer{n}": random.normal(0, 0.02, size).astype(np.float16) for n in range(layers)}


def step(weights, share=0.01, seed=None):
    random = np.random.default_rng(seed)
    for layer in weights.values():
        bits = layer.reshape(-1).view(np.uint16)
        bits[random.random(len(bits)) < share] += 1
    return weights


def size_of(weights):
    return sum(layer.nbytes for layer in weights.values())


def bits_of(weights):
    return {name: layer.tobytes() for name, layer in weights.items()}


def like(weights):
    return {name: np.zeros_like(layer) for name, layer in weights.items()}


def bytes_out(server):
    return server.client.info("stats")["total_net_output_bytes"]


def chunks(server, run_name):
    return sorted(server.client.scan_iter(f"rlt:{run_name}:chunk:*", count=1000))


def stored_bytes(server, run_name):
    return sum(map(server.client.strlen, chunks(server, run_name)))


def shared_bytes(shm):
    return sum(path.stat().st_blocks * 512 for path in shm.iterdir() if path.is_file())


def host_files(shm):
    return [path for path in shm.glob("*-host-*") if not path.name.split("-")[-1].startswith("v")]


def flip_a_bit(path, at=5000):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def holds_nothing(server, run_name, weights):
    eventually(lambda: not weights.stats()["bytes"] and not chunks(server, run_name))
