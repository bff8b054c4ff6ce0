"""Emptying this host's shared memory of a job whose server lives on."""

import os
import socket
import time

import rl_transport as rt
from rl_transport._payload.payloads import Payloads
from rl_transport._run.run import membership_of
from rl_transport._server import names

_NOTICING_SECONDS = 3.0


def _has_unnoticed_deaths(run: rt.Run) -> bool:
    return any(
        (member["state"], member["host"]) == ("alive", socket.gethostname())
        and not os.path.exists(f"/proc/{member['pid']}")
        for member in run.status()["members"]
    )


def clear_shared_memory(url: str, run_name: str) -> None:
    """What is still stored moves into Redis. Living processes keep their files."""
    with rt.Observer(url) as observer:
        if run_name not in observer.runs():
            return
    with rt.connect(url, run_name, reconnect_timeout=5, role="launch") as run:
        member = membership_of(run).member()
        if all(name.startswith(member.id) for name in names.run_files(member.epoch)):
            return
        limit = time.monotonic() + _NOTICING_SECONDS
        while _has_unnoticed_deaths(run) and time.monotonic() < limit:
            time.sleep(0.1)
        payloads = Payloads.of(member)
        for entry in run.status()["objects"]:
            payloads.rescue_stranded(f"{entry['kind']}:{names.escape(entry['name'])}:")
        payloads.delete_garbage(files=True)
