import pytest

import rl_transport as rt
from tests.queue.support import drain, take

ODD_NAMES = ["", "a b", "a:b,c=d/0", "{x}*", "%", "-", "leased", "wait_us", "名前\n\0", "\udc80"]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_a_name_is_only_text(join, name):
    run = join()
    queue = rt.Queue(run, name, groups=[name, "plain"], reader=name, max_attempts=1)
    queue.put_many(range(3))
    queue.get(group=name).release()
    take(queue, group=name)
    queue.load_state_dict(queue.state_dict())
    assert queue.groups() == {name: 1, "plain": 3}
    assert [item.value for item in queue.dead_letters(group=name)] == [0]
    assert drain(rt.Queue(run, name + "x"), group=name) == []
    queue.remove_group(name)
    assert (queue.groups(), drain(queue, group="plain")) == ({"plain": 3}, [0, 1, 2])


def test_bad_settings_name_their_argument(join):
    run = join()
    for error, word, options in [
        (ValueError, "max_items", {"max_items": 0}),
        (TypeError, "max_items", {"max_items": True}),
        (ValueError, "max_bytes", {"max_bytes": "plenty"}),
        (ValueError, "when_full", {"when_full": "block"}),
        (ValueError, "max_attempts", {"max_attempts": 0}),
        (ValueError, "per_version", {"max_lag": 1}),
        (ValueError, "max_lag", {"max_lag": -1, "per_version": 1}),
        (ValueError, "producers", {"producers": 0}),
        (TypeError, "groups", {"groups": "trainer"}),
        (ValueError, "groups", {"groups": ["a", "a"]}),
        (TypeError, "reader", {"reader": 1}),
        (ValueError, "world_size", {"rank": 0}),
        (ValueError, "rank", {"rank": 2, "world_size": 2}),
        (ValueError, "via", {"via": "post"}),
    ]:
        with pytest.raises(error, match=word):
            rt.Queue(run, "rollouts", **options)
    assert run.status()["objects"] == []


def test_bad_calls_name_their_argument_and_change_nothing(queue):
    queue.put(0)
    for error, word, call in [
        (ValueError, "count", lambda: queue.get(0)),
        (TypeError, "count", lambda: queue.get(1.0)),
        (ValueError, "at_least", lambda: queue.get(1, at_least=2)),
        (TypeError, "group", lambda: queue.get(group=None)),
        (TypeError, "min_version", lambda: queue.get(min_version="3")),
        (ValueError, "timeout", lambda: queue.get(timeout=-1)),
        (TypeError, "version", lambda: queue.put(1, version=1.5)),
        (TypeError, "worker", lambda: queue.put(1, worker="a")),
        (TypeError, "values", lambda: queue.put_many({"a": 1})),
        (TypeError, "version", lambda: queue.reserve(version=lambda: "new")),
        (ValueError, "limit", lambda: queue.dead_letters(limit=0)),
        (TypeError, "keys", lambda: queue.requeue(1)),
        (TypeError, "colour", lambda: queue.configure(colour=1)),
    ]:
        with pytest.raises(error, match=word):
            call()
    assert (queue.put_many([]), drain(queue)) == (0, [0])


def test_a_closed_handle_says_so(queue):
    queue.close(), queue.close()
    for call in (queue.get, queue.stats, lambda: queue.put(0), lambda: queue.put(0, confirm=False)):
        with pytest.raises(ValueError, match="closed"):
            call()
