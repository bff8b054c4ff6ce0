"""JAX starts threads that a fork would not survive, so each check runs in a process of its own."""

import os
import subprocess
import sys

import pytest


def arrays_keep_their_bits_and_belong_to_the_reader():
    import jax
    import jax.numpy as jnp
    import numpy as np
    from hypothesis import given, settings
    from hypothesis import strategies as st

    from rl_transport._values.codec import decode
    from tests.codec import strategies
    from tests.codec.compare import fingerprint, frame_of, round_trip

    dtypes = st.sampled_from("uint8 int32 float16 float32 bfloat16 float8_e5m2 complex64".split())  # noqa: SIM905

    @settings(strategies.seeded, max_examples=100)
    @given(strategies.arrays(dtypes.map(jnp.dtype)))
    def check(host):
        got = decode(frame := frame_of(array := jax.device_put(np.array(host))))
        np.frombuffer(frame, "u1")[:] = 0
        assert fingerprint(got) == fingerprint(array)

    check()
    for weak in (jnp.asarray(0.5), jnp.full(3, 2)):
        assert weak.weak_type and fingerprint(round_trip(weak)) == fingerprint(weak)
    assert jax.random.uniform(round_trip(jax.random.key(7))) == jax.random.uniform(
        jax.random.key(7)
    )
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    spread = jax.device_put(
        jnp.arange(4), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    )
    assert len(spread.devices()) == 2 and round_trip(spread).tolist() == [0, 1, 2, 3]


def what_would_arrive_wrong_is_refused():
    import jax
    import jax.numpy as jnp

    import rl_transport as rt

    jax.config.update("jax_enable_x64", True)
    frame = rt.dumps(jnp.array([2**40], jnp.int64))
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(rt.CodecError, match="jax_enable_x64"):
        rt.loads(frame)
    (donated := jnp.ones(2) + 1).delete()
    with pytest.raises(rt.CodecError, match=r"value\['w'\].*deleted"):
        rt.dumps({"w": donated})


def batches_stay_in_jax_or_become_tensors():
    import jax
    import jax.numpy as jnp
    import torch

    import rl_transport as rt
    from rl_transport.torch import RolloutDataset

    padded, lengths = rt.collate([jnp.ones(n, jnp.bfloat16) for n in (1, 2)], pad_value=-1)
    assert isinstance(padded, jax.Array) and padded.dtype == jnp.bfloat16
    assert padded.tolist() == [[1, -1], [1, 1]] and lengths.tolist() == [1, 2]
    with rt.local_server() as server, rt.connect(server.url) as run:
        queue = rt.Queue(run, "steps")
        queue.put_many([{"obs": jnp.full(2, n, jnp.bfloat16)} for n in range(4)])
        assert isinstance(queue.get(2, timeout=5).stack()["obs"], jax.Array)
        (batch,) = RolloutDataset(queue, 2, steps=1, timeout=5)
        assert batch["obs"].dtype == torch.bfloat16 and batch["obs"].tolist() == [[2, 2], [3, 3]]


@pytest.mark.parametrize(
    "check",
    [
        arrays_keep_their_bits_and_belong_to_the_reader,
        what_would_arrive_wrong_is_refused,
        batches_stay_in_jax_or_become_tensors,
    ],
)
def test_jax(check):
    program = f"import {__name__} as checks; checks.{check.__name__}()"
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
