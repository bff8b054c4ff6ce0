"""A link of 1 Gbit/s in each direction, made by the kernel on loopback.

All that goes to or from `FAR` crosses it, and nothing else does.
"""

import json
import subprocess

from scripts.benchmarks.elsewhere import require_loopback_only

FAR = "127.0.0.2"


def _tc(command: str) -> str:
    return subprocess.run(["tc", *command.split()], check=True, capture_output=True).stdout.decode()


def set_up() -> None:
    require_loopback_only()  # so that it slows nobody else down
    _tc("qdisc add dev lo root handle 1: htb")
    for number, end in enumerate(("src", "dst"), 1):
        _tc(f"class add dev lo parent 1: classid 1:{number} htb rate 1gbit burst 1mb cburst 1mb")
        _tc(f"filter add dev lo parent 1: protocol ip u32 match ip {end} {FAR} flowid 1:{number}")
        _tc(f"qdisc add dev lo parent 1:{number} handle {number}0: pfifo limit 10000")


def bytes_carried() -> int:
    queues = json.loads(_tc("-s -j qdisc show dev lo"))
    return sum(queue["bytes"] for queue in queues if queue["kind"] == "pfifo")
