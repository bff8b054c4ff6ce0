"""The messages that a pool of version 0.2.0 has stored are freed, and the pool works again."""

import shutil
from pathlib import Path

import rl_transport as rt
from tests.release.stored_2_mail import RUN, Stuck
from tests.support import RedisProcess, eventually


def test_the_upgrade_frees_the_mail_and_its_payloads(tmp_path, request):
    shutil.copy(Path(__file__).parent / "format-2-mail" / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    request.addfinalizer(server.kill)
    assert (
        len(server.client.keys("*:envs:mail:*")) == 2 and len(server.client.keys("*:chunk:*")) >= 3
    )
    with rt.connect(server.url, RUN) as run, rt.EnvPool(run, 3, make_env=Stuck, threads=1) as pool:
        stats = pool.stats()
        assert (stats["items"], stats["bytes"], stats["dropped_discarded"]) == (0, 0, 3)
        assert server.client.keys("*:envs:mail:*") == []
        eventually(lambda: not server.client.keys("*:chunk:*"))
        pool.reset(seeds=4, timeout=30)
        steps = pool.receive(at_least=None, timeout=30)
        assert [step.observation for step in steps] == [4, 5, 6]
