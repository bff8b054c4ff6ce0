"""The edits behind `--without` must keep up with the library's Lua."""

import pytest

import rl_transport as rt
from scripts.chaos_run import sabotage
from tests.proxy import AFTER, Proxy


@pytest.mark.parametrize("safeguard", sabotage.EDITS)
def test_each_edit_finds_its_passage(safeguard):
    assert sabotage.unmatched(safeguard) == []


def put_without_repeat_guard(pipe, url, name):
    sabotage.take_out("repeat-guard")
    with rt.connect(url, name) as run:
        queue = rt.Queue(run, "queue")
        queue.put("put once")
        pipe.send(queue.stats()["produced"])


def test_without_the_repeat_guard_a_lost_reply_doubles_a_write(server, run_name, spawn):
    with Proxy(server.port) as proxy:
        proxy.cut_once(AFTER, lambda command: b"put once" in b"".join(command))
        assert spawn(put_without_repeat_guard, proxy.url, run_name).receive() == 2
