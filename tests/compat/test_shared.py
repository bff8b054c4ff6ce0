"""The parts that all adapters share."""

import asyncio
import os
import pickle
import sys
import threading
from types import SimpleNamespace

import pytest

import rl_transport as rt
from rl_transport._awaiting.calls import on_thread
from rl_transport.compat._host import host_module, patch
from rl_transport.compat._remote import Remotable, local
from rl_transport.compat._site import Installation, Site
from tests.support import eventually


class Counter(Remotable):
    def __init__(self, start=0):
        self.count = start

    def add(self, amount):
        self.count += amount
        return self.count

    async def wait(self, started, ended):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def divide(self, by):
        return self.count / by


def publish_once(pipe, site):
    rt.Weights(site.connect()).publish("from the child")


def connect_across_a_fork(pipe, site):
    weights = rt.Weights(site.connect())
    if (pid := os.fork()) == 0:
        try:
            rt.Weights(site.connect()).publish(os.getpid())
            site.disconnect()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    pipe.send(weights.latest(timeout=20).value == pid)


def test_equal_sites_share_one_connection_until_it_is_closed(server, run_name):
    site = Site(server.url, run_name)
    run = site.connect()
    assert pickle.loads(pickle.dumps(site)).connect() is run
    site.disconnect()
    assert site.connect() is not run
    site.disconnect()


def test_a_site_takes_its_default_run_along(monkeypatch):
    monkeypatch.setenv("RL_TRANSPORT_RUN", "launched")
    pickled = pickle.dumps(Site())
    assert Site(run="named").run == "named"
    monkeypatch.delenv("RL_TRANSPORT_RUN")
    assert (pickle.loads(pickled).run, Site().run) == ("launched", "default")


def test_a_site_takes_its_default_server_along(server, run_name, join, spawn, monkeypatch):
    monkeypatch.setenv("RL_TRANSPORT_URL", server.url)
    assert Installation().current() == Site(server.url, "default")
    spawn(publish_once, Site(None, run_name), RL_TRANSPORT_URL="")
    assert rt.Weights(join()).latest(timeout=60).value == "from the child"


def test_a_forked_child_has_a_connection_of_its_own(server, run_name, spawn):
    assert spawn(connect_across_a_fork, Site(server.url, run_name)).receive()


def test_a_site_shows_no_password():
    assert "secret" not in repr(Site("redis://:secret@127.0.0.1", "job"))


def test_patching_reaches_names_that_were_already_imported(tmp_path, monkeypatch):
    package = tmp_path / "stand_in_host"
    package.mkdir()
    (package / "queues.py").write_text("class Queue: ...")
    (package / "main.py").write_text("from stand_in_host.queues import Queue")
    (package / "broken.py").write_text("import stand_in_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    main = host_module("stand_in_host.main")
    assert patch("stand_in_host.queues", Queue=Counter)
    assert main.Queue is sys.modules["stand_in_host.queues"].Queue is Counter
    assert not patch("stand_in_host.absent.module", Queue=Counter)
    with pytest.raises(ModuleNotFoundError, match="stand_in_dependency"):
        patch("stand_in_host.broken", Queue=Counter)


def test_without_ray_a_call_gives_a_reply(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    handle = Counter.options(num_cpus=10).remote(start=1)
    assert handle.add.remote(handle.add.options(name="first").remote(1)).result() == 4
    assert local(pickle.loads(pickle.dumps(handle))).count == 4
    with pytest.raises(TypeError):
        handle.add.remote("one")
    with pytest.raises(ZeroDivisionError):
        handle.divide.remote(0).result()

    async def awaited():
        return await handle.divide.remote(2), await handle.add.remote(1)

    assert asyncio.run(awaited()) == (2, 5)


def test_cancelling_a_reply_cancels_its_method():
    started, ended = threading.Event(), threading.Event()
    reply = Counter.remote().wait.remote(started, ended)
    assert started.wait(20)
    assert reply.cancel()
    assert ended.wait(20)


def test_cancelled_work_runs_to_its_end_and_keeps_what_it_has_read(join):
    queue, begun, discarded = rt.Queue(join(), "queue"), threading.Event(), []

    def read():
        begun.set()
        return queue.get(timeout=20)

    async def scenario():
        reading = asyncio.create_task(on_thread(read, discarded.append))
        await asyncio.to_thread(begun.wait)
        reading.cancel()
        await asyncio.sleep(0)
        queue.put("late")
        await asyncio.wait([reading])
        assert reading.cancelled()

    asyncio.run(scenario())
    eventually(lambda: discarded)
    assert discarded[0].values == ["late"] and queue.stats()["in_flight"] == 1


def test_with_a_stand_in_for_ray_a_call_gives_its_kind_of_reference(monkeypatch):
    stand_in = SimpleNamespace(
        is_initialized=lambda: True,
        ObjectRef=SimpleNamespace,
        put=lambda value: SimpleNamespace(value=value),
        get=lambda reference: reference.value,
    )
    monkeypatch.setitem(sys.modules, "ray", stand_in)
    handle = Counter.remote(2)
    assert handle.divide.remote(by=handle.add.remote(2)) == SimpleNamespace(value=1)
