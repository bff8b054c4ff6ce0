"""`flush` and `close` say that writes are stored, so they must ask the server whether they are."""

import pytest

import rl_transport as rt
from tests.faults.objects import OBJECTS, Episodes, Queue, Replay
from tests.faults.test_restarts import DURABLE, REPORTS, every_loss, every_object, restart


def writing_handle(each):
    return each._publisher if isinstance(each, Episodes) else each.handle


@pytest.fixture
def lose_a_write(start_redis, join):
    def lose(kind, loss):
        server = start_redis()
        run = join(server.url)
        writer = kind(run)
        writer.write(0, "saved")
        if loss == "rolled back":
            server.client.save()
        writer.write(1, "lost")
        restart(server)
        return run, writer

    return lose


@pytest.mark.parametrize("kind", [Episodes, Queue, Replay])
@every_loss
def test_flush_raises_for_writes_that_the_server_has_lost(lose_a_write, kind, loss):
    _, writer = lose_a_write(kind, loss)
    with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
        writing_handle(writer).flush()
    writing_handle(writer).close()  # the caller has been told


@every_object
@every_loss
def test_close_raises_for_writes_that_the_server_has_lost(lose_a_write, kind, loss):
    _, writer = lose_a_write(kind, loss)
    with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
        writing_handle(writer).close()


@every_loss
@pytest.mark.parametrize("is_dropped", [False, True])
def test_closing_the_run_raises_for_its_handles(lose_a_write, loss, is_dropped):
    run, writer = lose_a_write(Queue, loss)
    if is_dropped:
        del writer
    with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
        run.close()
    run.close()


def test_a_restart_that_loses_nothing_raises_nothing(start_redis, join):
    server = start_redis(*DURABLE)
    with join(server.url) as run:
        writers = [kind(run) for kind in OBJECTS]
        for each in writers:
            each.write(0, "kept")
        restart(server)
        for each in writers:
            writing_handle(each).close()
    assert [kind(join(server.url)).read(0) for kind in OBJECTS] == ["kept"] * len(OBJECTS)


def test_a_run_that_somebody_has_deleted_closes_quietly(join):
    run = join()
    queue = rt.Queue(run, "queue")
    queue.put("deleted on purpose")
    join().delete()
    queue.close()
    run.close()
    with pytest.raises(ValueError, match="closed"):
        queue.put("refused")
