"""`version` names the weights that the caller runs: on an event loop, and after a failed load."""

import asyncio
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from rl_transport._objects.weights.fill import leaves
from tests.support import eventually


def layers(value):
    return {name: np.full(3, value) for name in "abc"}


def versions_in(target):
    return {int(each[0]) for each in target.values()}


def is_waiting_for_its_loop(worker):
    return worker._handover.here._job is not None


async def start_and_hold_the_loop(worker, target):
    """Returns an awaited read that has its weights, and has not filled the target yet."""
    task = asyncio.create_task(aio.wrap(worker).poll(into=target))
    await asyncio.sleep(0)
    eventually(lambda: is_waiting_for_its_loop(worker))
    return task


def test_nothing_changes_under_a_task_that_does_not_await(pair, monkeypatch):
    trainer, worker = pair
    policy, threads, copy_into = layers(0), set(), leaves.copy_into

    def noting_the_thread(*arguments):
        threads.add(threading.current_thread())
        copy_into(*arguments)

    async def serve():
        task = await start_and_hold_the_loop(worker, policy)
        assert (versions_in(policy), worker.version) == ({0}, None)
        policy["b"] = np.zeros(3)  # as a forward pass may replace a buffer
        while not task.done():
            assert versions_in(policy) == {worker.version or 0}
            await asyncio.sleep(0)
        return task.result().version

    monkeypatch.setattr(leaves, "copy_into", noting_the_thread)
    trainer.publish(layers(1))
    assert (asyncio.run(serve()), versions_in(policy)) == (1, {1})
    assert threads == {threading.current_thread()}


def test_an_awaited_misfit_reaches_its_caller(trainer, worker):
    trainer.publish(layers(1))
    with pytest.raises(ValueError, match="only they have"):
        asyncio.run(aio.wrap(worker).poll(into={"a": np.zeros(3)}))
    assert worker.version is None


def test_a_synchronous_read_on_the_loop_does_not_wait_for_that_loop(trainer, worker):
    async def mix():
        task = await start_and_hold_the_loop(worker, policy)
        return worker.latest(timeout=10).version, (await task).version

    policy = layers(0)
    trainer.publish(layers(1))
    assert (asyncio.run(mix()), versions_in(policy)) == ((1, 1), {1})


def test_a_cancelled_read_reports_what_the_target_holds_and_is_offered_again(trainer, worker):
    async def cancel():
        (task := await start_and_hold_the_loop(worker, policy)).cancel()
        await asyncio.wait([task])
        assert task.cancelled() and versions_in(policy) == {worker.version or 0}

    policy = layers(0)
    trainer.publish(layers(1))
    asyncio.run(cancel())
    assert worker.poll(timeout=10).version == 1


def test_a_read_whose_loop_is_closed_changes_nothing_and_ends(trainer, worker):
    async def start():
        await start_and_hold_the_loop(worker, policy)
        loop.stop()

    trainer.publish(layers(1))
    loop, policy = asyncio.new_event_loop(), layers(0)
    loop.set_exception_handler(lambda loop, context: None)  # that a pending task is destroyed
    starting = loop.create_task(start())
    loop.run_forever()
    loop.close()
    starting.result()
    eventually(lambda: not is_waiting_for_its_loop(worker))
    assert (versions_in(policy), worker.version) == ({0}, None)
    assert worker.poll(timeout=10).version == 1


def test_version_follows_a_fill_that_an_interrupt_has_completed(trainer, worker, monkeypatch):
    def interrupt_once(target, source):
        raise KeyboardInterrupt

    trainer.publish(layers(1))
    calls, policy = iter([np.copyto, interrupt_once]), layers(0)
    monkeypatch.setattr(leaves, "copy_into", lambda *given: next(calls, np.copyto)(*given))
    with pytest.raises(KeyboardInterrupt):
        worker.poll(into=policy)
    assert (versions_in(policy), worker.version) == ({1}, 1)
    assert worker.poll().version == 1


def test_a_target_that_is_left_half_filled_has_no_version(trainer, worker, monkeypatch):
    def fail(target, source):
        raise RuntimeError("the device has gone")

    trainer.publish(layers(1))
    worker.poll(into=(policy := layers(0)))
    trainer.publish(layers(2))
    calls = iter([np.copyto, fail])
    with monkeypatch.context() as patch, pytest.raises(rt.CodecError, match="two versions"):
        patch.setattr(leaves, "copy_into", lambda *given: next(calls)(*given))
        worker.poll(into=policy)
    assert (versions_in(policy), worker.version) == ({1, 2}, None)
    assert worker.poll(into=policy).version == worker.version == 2


def load_and_fail(worker):
    with worker.open() as version:
        list(version.tensors())
        raise MemoryError


def await_a_load_and_fail(worker):
    async def load():
        async with aio.wrap(worker).open() as version:
            async for _ in version.tensors():
                pass
            raise MemoryError

    asyncio.run(load())


@pytest.mark.parametrize("load", [load_and_fail, await_a_load_and_fail])
def test_a_load_that_fails_after_the_last_tensor_is_no_read(join, trainer, load):
    worker = rt.Weights(run := join(role="engine"))
    for before, shown in [(None, {}), (1, {"policy": 1})]:
        label = trainer.publish(layers(1))
        with pytest.raises(MemoryError):
            load(worker)
        (member,) = (each for each in run.status()["members"] if each["role"] == "engine")
        assert (worker.version, member["weights"]) == (before, shown)
        assert worker.poll().version == label


def test_a_failed_block_leaves_a_later_read_alone(trainer, worker):
    trainer.publish(layers(1))
    with pytest.raises(MemoryError), worker.open() as version:
        list(version.tensors())
        trainer.publish(layers(2))
        worker.poll()
        raise MemoryError
    assert (worker.version, worker.poll()) == (2, None)
