"""What `flush` and `close` promise."""

import asyncio
import os

import pytest

import rl_transport as rt
from rl_transport import aio
from tests.support import eventually
from tests.trajectories.steps import fill, keys_of, step


def play_and_vanish(pipe, url, name):
    with rt.TrajectoryBuffer(rt.connect(url, name), "replay").writer() as writer:
        for number in range(100):
            writer.append(step(number))
        writer.end(terminated=True)
    os._exit(0)


def test_a_process_may_vanish_once_its_writer_is_closed(server, run_name, open_buffer, spawn):
    buffer = open_buffer()
    assert spawn(play_and_vanish, server.url, run_name).join() == 0
    window = buffer.sample(1, 100, timeout=0)
    assert window.data["action"].tolist() == [list(range(100))]
    assert window.is_terminal[0, -1]


def test_an_awaited_close_confirms_too(server, run_name, open_buffer):
    other = open_buffer()

    async def main():
        async with aio.connect(server.url, run_name) as run:
            buffer = await aio.TrajectoryBuffer(run, "replay")
            async with await buffer.writer() as writer:
                await writer.append(step(0))
            assert other.stats()["items"] == 1
            writer = await buffer.writer()
            await writer.append(step(1))
            await writer.close()
            assert other.stats()["items"] == 2

    asyncio.run(main())


def test_a_close_that_has_timed_out_can_be_repeated(open_buffer):
    buffer = open_buffer(samples_per_insert=1, slack=4)
    fill(buffer, 16)
    writer = buffer.writer()
    writer.append(step(16))
    with pytest.raises(rt.Timeout, match="samples lag behind"):
        writer.close(timeout=0.2)
    buffer.configure(samples_per_insert=None, slack=None)
    writer.close(timeout=20)
    assert buffer.stats()["items"] == 17


def test_closing_a_writer_names_the_steps_that_came_too_late(open_buffer):
    buffer = open_buffer()
    fill(buffer, 2)
    open_buffer().finish()
    with pytest.raises(rt.Finished) as caught, buffer.writer() as writer:
        writer.append(step(2))
    assert caught.value.unconfirmed == [2]


@pytest.mark.parametrize("also_learns", [False, True])
@pytest.mark.parametrize("call", ["flush", "close", "close the writer"])
def test_a_rollback_is_raised(start_redis, join, call, also_learns):
    server = start_redis()
    buffer = rt.TrajectoryBuffer(join(server.url), "replay")
    fill(buffer, 3)
    server.client.save()
    writer = buffer.writer()
    writer.append(step(100))
    buffer.flush()
    if also_learns:
        buffer.sync()
    server.kill()
    server.start()
    if also_learns:  # the thread that follows the log hears of it first
        eventually(lambda: buffer._replica.here._untold)
    with pytest.raises(rt.Unavailable, match="has lost writes"):
        {"flush": buffer.flush, "close": buffer.close, "close the writer": writer.close}[call]()
    if call != "close":
        fill(buffer, 1, first=200)
        buffer.sync()
        assert set(buffer.sample(200).data["action"][:, 0]) == {0, 1, 2, 200}


def test_a_writer_goes_on_after_the_server_has_lost_its_layout(start_redis, join):
    server = start_redis()
    buffer = rt.TrajectoryBuffer(join(server.url), "replay")
    server.client.save()
    fill(buffer, 3)
    server.kill()
    server.start()
    with pytest.raises(rt.Unavailable, match="has lost writes"):
        buffer.flush()
    fill(buffer, 2)
    assert keys_of(rt.TrajectoryBuffer(join(server.url), "replay")) == [0, 1]


def append_too_late_in_a_fork(pipe, url, name):
    run = rt.connect(url, name)
    # A child resets its objects in no fixed order, so one handle could pass by chance.
    buffers = [rt.TrajectoryBuffer(run, "replay") for _ in range(12)]
    fill(buffers[0], 1)
    buffers[0].finish()
    if os.fork() == 0:
        lost = []
        for buffer in buffers:
            try:
                with buffer.writer() as writer:
                    writer.append(step(1))
            except rt.Finished as error:
                lost.append(error.unconfirmed)
        pipe.send(lost)
        os._exit(0)
    os.wait()


def test_closing_a_writer_in_a_forked_child_names_its_lost_steps(server, run_name, spawn):
    assert spawn(append_too_late_in_a_fork, server.url, run_name).receive() == [[0]] * 12
