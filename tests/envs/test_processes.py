"""What a pool's own processes inherit from the trainer, and how they end with it."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import random
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.envs import process
from tests.envs.support import Counter, Echo, await_arrival, is_running, restart
from tests.support import eventually


class Dice(Echo):
    def roll(self):
        import torch

        libc = ctypes.CDLL(None)
        return random.random(), np.random.rand(), torch.rand(()).item(), libc.rand(), libc.lrand48()


def test_every_process_has_random_streams_of_its_own(started):
    Dice().roll()
    rolls = started(2, make_env=Dice, processes=2, start_method="fork").call("roll")
    for draws in zip(*rolls, Dice().roll(), strict=True):
        assert len(set(draws)) == 3


def test_a_seed_that_make_env_sets_holds(started):
    def make():
        random.seed(1)
        return Dice()

    rolls = started(1, make_env=make, processes=1, start_method="fork").call("roll")
    assert rolls[0][0] == random.Random(1).random()


def test_a_script_that_seeds_at_its_top_is_spawned_with_other_streams(launch, server, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        """
import random, sys, uuid
import rl_transport as rt

random.seed(0)

class Dice:
    def roll(self):
        return __name__, random.random()

if __name__ == "__main__":
    with rt.connect(sys.argv[1], uuid.uuid4().hex) as run:
        pool = rt.EnvPool(run, 2, make_env=Dice, processes=2, start_method="spawn")
        names, rolls = zip(*pool.call("roll", timeout=60))
        print(*names, len(set(rolls)))
"""
    )
    assert launch("python", script, server.url).ends() == "__mp_main__ __mp_main__ 2\n"


class Network(Echo):
    def think(self, threads=None):
        import torch

        if threads:
            torch.set_num_threads(threads)
        product = torch.ones(256, 512) @ torch.ones(512, 512, requires_grad=True)
        return product.sqrt().numpy()[0, 0] ** 2, torch.get_num_threads(), np.geterr()["over"]


def test_an_environment_computes_with_torch_after_the_trainer_has(started):
    import torch

    cores = len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack, torch.no_grad(), np.errstate(over="raise"):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        Network().think(2)
        pool = started(2, make_env=Network, processes=2, start_method="fork")
    share = 2 if cores >= 4 else 1
    over = "warn" if np.__version__.startswith("1.") else "raise"  # NumPy 1 keeps it by thread.
    assert pool.call("think", timeout=30) == [(pytest.approx(512), share, over)] * 2
    assert pool.call("think", 2, timeout=30) == [(pytest.approx(512), 2, over)] * 2


class Deep(Echo):
    def stack_bytes(self):
        libc, size = ctypes.CDLL(None), ctypes.c_size_t()
        libc.pthread_self.restype = ctypes.c_void_p
        attributes = ctypes.create_string_buffer(256)
        libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        return size.value


class Scheduled(Echo):
    def policy(self):
        return os.sched_getscheduler(0)

    def pid(self):
        return os.getpid()


def test_by_default_there_is_a_process_for_each_allotted_core(started):
    allotted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allotted)])
    try:
        pool = started(4, make_env=Scheduled)
    finally:
        os.sched_setaffinity(0, allotted)
    assert len(set(pool.call("pid"))) == 1


def test_only_the_pools_own_processes_become_batch_processes(started):
    if os.sched_getscheduler(0) != os.SCHED_OTHER or subprocess.call(["chrt", "-b", "0", "true"]):
        pytest.skip("this process has no say in its scheduling")
    assert started(1, make_env=Scheduled, processes=1).call("policy") == [os.SCHED_BATCH]
    assert started(1, make_env=Scheduled, threads=1, name="t").call("policy") == [os.SCHED_OTHER]


def test_an_unlimited_stack_stays_large(started):
    limits = resource.getrlimit(resource.RLIMIT_STACK)
    if limits[1] != resource.RLIM_INFINITY:
        pytest.skip("this account's stack has a hard limit")
    resource.setrlimit(resource.RLIMIT_STACK, (limits[1], limits[1]))
    try:
        pool = started(1, make_env=Deep, processes=1, start_method="fork")
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, limits)
    assert pool.call("stack_bytes")[0] >= 2**29


def test_stopping_a_process_does_not_signal_the_trainers_event_loop(started):
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with ours, theirs, contextlib.ExitStack() as stack:
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
        started(1, processes=1, start_method="fork").close()
        theirs.send(b"\0")
        assert signal.SIGTERM not in ours.recv(100)


class Owner(Counter):
    """Has a simulator that only `close` ends."""

    def __init__(self, folder, number):
        super().__init__(number)
        self.mark = Path(folder, f"closed {number}")
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        self.simulator = context.Process(target=lambda: (ready.set(), time.sleep(60)))
        self.simulator.start()
        ready.wait()

    def close(self):
        self.simulator.terminate()
        self.simulator.join()
        self.mark.touch()


def train(pipe, url, name, make_env, start_method, action):
    os.setsid()
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process.STOPPING_SECONDS = 0.2 if make_env is Deaf else process.STOPPING_SECONDS
    run = rt.connect(url, name)
    pool = rt.EnvPool(run, 3, make_env=make_env, processes=2, start_method=start_method)
    restart(pool)
    pids = pool.call("pid")
    pool.send({0: action})
    pipe.send(pids)
    if pipe.recv() == "fork":
        if not (pid := os.fork()):
            time.sleep(100)
            os._exit(0)
        pipe.send(pid)
        pipe.recv()


@pytest.mark.parametrize(
    ("start_method", "ending"),
    [
        ("fork", "return"),
        ("fork", "SIGKILL"),
        ("fork", "SIGKILL, leaving a fork"),
        ("fork", "SIGINT to the group"),
        ("fork", "SIGTERM to the group"),
        ("fork", "SIGHUP to the group"),
        ("spawn", "SIGKILL"),
        ("forkserver", "SIGKILL, leaving a fork"),
    ],
)
def test_environments_are_closed_however_the_trainer_ends(
    spawn, server, run_name, tmp_path, gate, request, start_method, ending
):
    make_env = functools.partial(Owner, tmp_path)
    trainer = spawn(train, server.url, run_name, make_env, start_method, str(gate))
    pids = trainer.receive()
    await_arrival(gate)
    if "fork" in ending:
        trainer.send("fork")
        request.addfinalizer(functools.partial(os.kill, trainer.receive(), signal.SIGKILL))
    if ending == "return":
        trainer.send()
    elif "group" in ending:
        os.killpg(trainer.pid, signal.Signals[ending.split()[0]])
    else:
        os.kill(trainer.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))
    assert len(list(tmp_path.glob("closed *"))) == 3


class Deaf(Counter):
    def reset(self, seed=None):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return super().reset()


def test_a_process_that_will_not_stop_does_not_outlive_the_trainer(spawn, server, run_name):
    trainer = spawn(train, server.url, run_name, Deaf, "fork", "a")
    pids = trainer.receive()
    os.kill(trainer.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def test_an_environment_that_is_being_made_is_finished_and_closed(join, tmp_path):
    def make(number):
        env = Owner(tmp_path, number)
        signal.raise_signal(signal.SIGTERM)
        return env

    pool = rt.EnvPool(join(), 2, make_env=make, processes=1, start_method="fork")
    with pytest.raises(rt.WorkerFailed):
        restart(pool)
    assert [path.name for path in tmp_path.iterdir()] == ["closed 0"]


def test_a_request_to_stop_does_not_cut_closing_short(started, join, tmp_path):
    class Interrupted(Owner):
        def close(self):
            signal.raise_signal(signal.SIGTERM)
            super().close()

    make = functools.partial(Interrupted, tmp_path)
    pool = started(2, make_env=make, processes=1, start_method="fork")
    pid = pool.call("pid")[0]
    started(2, threads=1)  # its server takes over, so the process closes its environments
    eventually(lambda: not is_running(pid))
    assert len(list(tmp_path.iterdir())) == 2
