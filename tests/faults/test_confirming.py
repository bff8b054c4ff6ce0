"""`flush` and `close` return only if every unconfirmed write before them is stored."""

import gc
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import rl_transport as rt
from rl_transport._objects.queue.scripts import PUT
from rl_transport._payload.sender import Sender
from rl_transport._run.scripts import RESOLVE
from tests.payload.tools import states
from tests.proxy import LATE, Proxy, calls
from tests.queue.support import PATIENCE, drain, take
from tests.support import eventually, frame_of


def finished_queue(run):
    queue = rt.Queue(run, "queue")
    queue.finish()
    return queue, queue.put


def finished_buffer(run):
    buffer = rt.ReplayBuffer(run, "replay")
    buffer.finish()
    return buffer, buffer.add


def displaced_publisher(run):
    publisher = rt.RolloutPublisher(run, 0, 1)
    rt.RolloutPublisher(run, 0, 1).close()
    return publisher, lambda value, **options: publisher.store(value, number=0, **options)


doomed = pytest.mark.parametrize(
    ("open_doomed", "error"),
    [
        (finished_queue, rt.Finished),
        (finished_buffer, rt.Finished),
        (displaced_publisher, rt.LeaseLost),
    ],
)


def senders():
    return {thread for thread in threading.enumerate() if "sender" in thread.name}


def test_a_run_reports_the_lost_writes_of_handles_that_were_dropped(join, caplog):
    earlier, runs = senders(), [join() for _ in range(3)]
    openers = (finished_queue, finished_buffer, displaced_publisher)
    for run, open_doomed in zip(runs, openers, strict=True):
        open_doomed(run)[1]("lost", confirm=False)
    # A handle is kept alive by its sender, which ends after a while without work.
    assert senders() - earlier
    eventually(lambda: senders() <= earlier)
    gc.collect()
    assert caplog.text.count("Unconfirmed") == 1  # a write after the end is no fault
    for run, error in zip(runs, (rt.Finished, rt.Finished, rt.LeaseLost), strict=True):
        with pytest.raises(error) as failure:
            run.close()
        assert failure.value.unconfirmed == [0]


def test_a_run_waits_for_the_writes_of_a_handle_that_was_dropped(join):
    run, reader = join(), rt.Queue(join(), "queue", max_items=1)
    reader.put("in the way")
    rt.Queue(run, "queue").put("waiting", confirm=False)
    gc.collect()
    with pytest.raises(rt.Timeout) as failure:
        run.close(timeout=0.05)
    assert failure.value.unconfirmed == [0]


@doomed
@pytest.mark.parametrize("ending", ["flush", "close"])
def test_the_author_is_told_though_another_thread_got_the_error(
    join, background, open_doomed, error, ending
):
    handle, write = open_doomed(join())
    write("lost", confirm=False)
    assert isinstance(background(handle.flush).exception(PATIENCE), error)
    with pytest.raises(error) as failure:
        getattr(handle, ending)()
    assert failure.value.unconfirmed == [0]
    handle.close()  # The loss is reported to each thread only once.


@doomed
def test_closing_reports_the_lost_write_of_a_thread_that_has_ended(join, open_doomed, error):
    run = join()
    _, write = open_doomed(run)
    with ThreadPoolExecutor() as pool:
        pool.submit(write, "lost", confirm=False).result()
    with pytest.raises(error) as failure:
        run.close()
    assert failure.value.unconfirmed == [0]


def test_a_threads_write_does_not_fail_for_the_lost_write_of_another(join, background, caplog):
    queue = rt.Queue(join(), "queue", max_items=1, when_full="raise")
    queue.put("in the way")
    queue.put("lost", confirm=False)
    eventually(lambda: "Unconfirmed" in caplog.text)
    assert take(queue) == ["in the way"]
    background(queue.put, "stored").result(PATIENCE)
    with pytest.raises(rt.Full):
        queue.flush()
    assert drain(queue) == ["stored"]


def test_a_write_that_was_refused_when_repeated_does_not_land_later(start_redis):
    server = start_redis()
    with Proxy(server.port) as proxy, rt.connect(proxy.url) as run:
        queue = rt.Queue(run, "queue")
        queue.put("before")
        server.client.config_set("maxmemory", 1)
        proxy.cut_once(LATE, calls(PUT))
        with pytest.raises(rt.Full, match="maxmemory"):
            queue.put("refused")
        server.client.config_set("maxmemory", 0)
        (reply,) = proxy.deliver_late()
        assert not reply.startswith(b"-")
        queue.put("after")
        assert drain(queue) == ["before", "after"]


def test_a_write_that_lands_while_its_repeat_is_refused_is_confirmed(start_redis):
    server = start_redis()
    with Proxy(server.port) as proxy, rt.connect(proxy.url) as run:
        queue = rt.Queue(run, "queue")
        queue.put("before")
        server.client.config_set("maxmemory", 1)
        attempts = [LATE, None]

        def deliver_after_the_refusal(command):
            if calls(PUT)(command) and attempts:
                return attempts.pop(0)
            if calls(RESOLVE)(command):
                server.client.config_set("maxmemory", 0)
                proxy.deliver_late()
            return None

        proxy.rule = deliver_after_the_refusal
        queue.put("late")
        assert drain(queue) == ["before", "late"]


def interrupt_the_wait_for_the_sender():
    main = threading.main_thread().ident

    def is_waiting():
        stack = traceback.walk_stack(frame_of(main))
        return any(frame.f_code is Sender.await_sender.__code__ for frame, _ in stack)

    eventually(is_waiting)
    signal.pthread_kill(main, signal.SIGINT)


def close_twice(pipe, url, name, what):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = rt.connect(url, name)
    queue = rt.Queue(run, "queue")
    close = {"handle": queue.close, "run": run.close}[what]
    for number in range(3):
        queue.put(number, confirm=False)
    threading.Thread(target=interrupt_the_wait_for_the_sender).start()
    with pytest.raises(KeyboardInterrupt):
        close()
    queue.put(3, confirm=False)
    pipe.send("interrupted")
    close()
    pipe.send("closed")
    signal.pause()  # Ending would close the run too.


@pytest.mark.parametrize("what", ["handle", "run"])
def test_an_interrupted_close_leaves_all_open_and_the_next_completes_it(
    server, join, spawn, run_name, what
):
    reader = rt.Queue(join(), "queue", max_items=1)
    writer = spawn(close_twice, server.url, run_name, what)
    assert writer.receive() == "interrupted"
    assert [take(reader) for _ in range(4)] == [[0], [1], [2], [3]]
    assert writer.receive() == "closed"
    assert reader.stats()["writers"] == 0


def put_and_return(pipe, run):
    queue = rt.Queue(run, "queue")
    for number in range(20):
        queue.put(number, confirm=False)
    pipe.send("returning")


def test_a_run_that_was_passed_to_a_fork_servers_child_is_flushed_at_its_exit(join, spawn):
    run = join()
    reader = rt.Queue(run, "queue", max_items=1)
    child = spawn(put_and_return, run)
    assert child.receive() == "returning"
    assert [take(reader)[0] for _ in range(20)] == list(range(20))
    assert child.join() == 0
    assert sorted(states(run)) == ["alive", "closed"]
