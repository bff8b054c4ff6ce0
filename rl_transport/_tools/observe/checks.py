"""What can be wrong with a server or a host, each with its fix."""

import contextlib
import glob
import os
import re
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from rl_transport._base.errors import TransportError
from rl_transport._base.text import amount, shown
from rl_transport._run.conditions import is_present
from rl_transport._run.object_status import objects_in
from rl_transport._server import names
from rl_transport._server.address import Node
from rl_transport._server.connection import Connection
from rl_transport._server.server import Server
from rl_transport._server.topology import server_info

Result: TypeAlias = dict[str, str]

_LEVELS = ("ok", "warning", "problem")
_SLOW_TRIP_SECONDS = 0.005
_CONTAINER_SHM = 64 * 2**20
_FILE = re.compile(r"rlt-([0-9a-f]{16})-.+")


def result(check: str, level: str, finding: str, fix: str = "") -> Result:
    return {"check": check, "level": level, "finding": finding, "fix": fix}


def unreachable(error: TransportError) -> Result:
    fix = (
        "check the URL and its password, or start Redis 7.0 or later with `rl-transport serve` "
        "or `docker compose up`"
    )
    return result("server", "problem", str(error), fix)


def budget(statuses: Iterable[dict[str, Any]]) -> int:
    """The bytes that the objects of these runs may come to hold."""
    return sum(each.room_needed() for status in statuses for each in objects_in(status))


def _advice_on_room(statuses: list[dict[str, Any]]) -> str:
    """That of the largest object that has any, if it takes a good part of the budget."""
    advising = [each for status in statuses for each in objects_in(status) if each.advice_on_room()]
    largest = max(advising, key=lambda each: each.room_needed(), default=None)
    if largest is None or 4 * (size := largest.room_needed()) <= budget(statuses):
        return ""
    return f"The {largest.title} may take {amount(size)}. {largest.advice_on_room()}"


def _infos(server: Server) -> dict[Node, dict[str, str]]:
    return server.retrying(
        lambda timeout: {
            node: server.on(node, timeout, server_info) for node in server.topology.masters
        }
    )


def _worst(results: dict[Node, Result]) -> Result:
    node = max(results, key=lambda node: _LEVELS.index(results[node]["level"]))
    worst = results[node]
    if len(results) > 1 and worst["level"] != "ok":
        worst["finding"] += f" (shard {node})"
    return worst


def of_server(server: Server) -> list[Result]:
    infos = _infos(server)
    trip = _worst({node: _round_trip(server, node) for node in infos})
    if not all("used_memory" in info for info in infos.values()):
        finding = f"{server.address} does not give its settings in INFO, so they are unknown"
        fix = "if it is fakeredis, install redis-server; otherwise allow this user +info"
        return [result("server", "warning", finding, fix), trip]
    info = next(iter(infos.values()))
    product = "valkey" if "valkey_version" in info else "redis"
    shards = f", {len(infos)} shards" if server.topology.sharded else ""
    version = f"{product.title()} {info.get(f'{product}_version')} at {server.address}{shards}"
    found = result("server", "ok", version)
    if info.get("role") == "slave":
        found = result("server", "problem", f"{version} is a replica", "use its master's URL")
    settings = [
        _worst({node: check(info) for node, info in infos.items()})
        for check in (_eviction, _persistence)
    ]
    return [found, trip, *settings]


def _round_trip(server: Server, node: Node) -> Result:
    def ping(connection: Connection) -> float:
        started = time.perf_counter()
        connection.call("PING")
        return time.perf_counter() - started

    trip = server.retrying(
        lambda timeout: statistics.median(server.on(node, timeout, ping) for _ in range(21))
    )
    finding = f"{trip * 1000:.2f} ms, the median of 21"
    if trip < _SLOW_TRIP_SECONDS:
        return result("round trip", "ok", finding)
    fix = "run the server nearer or on a quieter host, or write with confirm=False or in batches"
    return result("round trip", "warning", f"{finding}; every confirmed write takes as long", fix)


def _eviction(info: dict[str, str]) -> Result:
    policy = info.get("maxmemory_policy", "unknown")
    if not policy.startswith("allkeys"):
        return result("eviction", "ok", f"{policy}, which never evicts a run's keys")
    level = "warning" if info.get("maxmemory") == "0" else "problem"
    finding = f"{policy} deletes stored data unnoticed once the memory cap is reached"
    return result("eviction", level, finding, "CONFIG SET maxmemory-policy noeviction")


def _persistence(info: dict[str, str]) -> Result:
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        fix = "make room in the server's directory, and check that it may write there"
        return result("persistence", "problem", "the last write to disk failed", fix)
    if info.get("aof_enabled") == "1":
        return result("persistence", "ok", "an append-only file; runs survive a restart")
    finding = "no append-only file; a restart of the server loses confirmed writes"
    fix = "CONFIG SET appendonly yes, or start `rl-transport serve` with --directory"
    return result("persistence", "warning", finding, fix)


def memory(server: Server, statuses: list[dict[str, Any]]) -> Result:
    infos, advice = _infos(server), _advice_on_room(statuses)
    share = budget(statuses) // len(infos)
    return _worst({node: _memory(info, share, advice) for node, info in infos.items()})


def _memory(info: dict[str, str], budget: int, advice: str) -> Result:
    if "maxmemory" not in info:
        return result("memory cap", "warning", "unknown", "see that maxmemory is set")
    used, cap = int(info["used_memory"]), int(info["maxmemory"])
    enough = max(2**30, 2 * max(budget, used)) >> 20
    raise_it = f"CONFIG SET maxmemory {enough}mb, if the host has that much"
    if not cap:
        finding = f"none, with {amount(used)} in use; the kernel may kill a server that grows"
        return result("memory cap", "warning", finding, raise_it)
    finding = f"{amount(used)} of {amount(cap)} in use"
    if used > 0.9 * cap:
        fix = f"{raise_it}, or remove old runs with `rl-transport delete`"
        fix += f". {advice}" if advice else ""
        return result("memory cap", "problem", f"{finding}; at the cap, writes raise Full", fix)
    if budget > cap and advice:
        finding += f", and the objects may need {amount(budget)}"
        return result("memory cap", "warning", finding, f"{raise_it}. {advice}")
    if budget > cap:
        finding += f", and the objects' max_bytes allow {amount(budget)}"
        return result("memory cap", "warning", finding, f"lower max_bytes, or {raise_it}")
    return result("memory cap", "ok", finding)


def shared_memory(budget: int) -> Result:
    directory = names.shm_directory()
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)):
        finding = f"cannot write to {directory}, so large values go through Redis"
        fix = "set RL_TRANSPORT_SHM_DIR to a directory on a tmpfs"
        return result("shared memory", "warning", finding, fix)
    space = os.statvfs(directory)
    size, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    finding = f"{directory} has {amount(free)} of {amount(size)} free"
    if not size or (free > _CONTAINER_SHM and size >= budget):  # a tmpfs of size 0 has no limit
        return result("shared memory", "ok", finding)
    if budget > size:
        finding += f", and the objects' max_bytes allow {amount(budget)}"
    fix = (
        "enlarge it: --shm-size in Docker, an emptyDir with medium Memory in Kubernetes, or "
        f"`mount -o remount,size={max(2, (budget >> 30) + 1)}G {shlex.quote(directory)}`"
    )
    return result("shared memory", "warning", f"{finding}; what does not fit goes to Redis", fix)


def _mapped_epochs() -> set[str]:
    """Of the runs whose files a process is using, as far as this user may see that."""
    found = set()
    for maps in glob.glob("/proc/[0-9]*/maps"):
        with contextlib.suppress(OSError):
            found.update(_FILE.findall(Path(maps).read_text(errors="replace")))
    return found


def leftovers(epochs: dict[str, str], statuses: dict[str, dict[str, Any]]) -> Iterator[Result]:
    """Files on this host of runs that the server does not know, or that nobody is in."""
    directory, sizes = names.shm_directory(), Counter[str]()
    with contextlib.suppress(OSError):
        for file in list(os.scandir(directory)):
            with contextlib.suppress(OSError):
                if match := _FILE.fullmatch(file.name):
                    sizes[match[1]] += file.stat(follow_symlinks=False).st_blocks * 512
    unknown = {epoch for epoch in sizes.keys() - epochs.keys() if sizes[epoch]}
    strangers = sorted(unknown and unknown - _mapped_epochs())
    deserted = [
        epoch
        for epoch, run in epochs.items()
        if epoch in sizes and run in statuses and not any(map(is_present, statuses[run]["members"]))
    ]
    if strangers:
        size = amount(sum(sizes[epoch] for epoch in strangers))
        files = " ".join(shlex.quote(names.file_path(epoch, "")) + "*" for epoch in strangers[:10])
        finding = f"{size} in {directory} belong to no run on this server, and are not mapped"
        fix = f"unless a run on another server uses them: rm {files}"
        yield result("leftover files", "warning", finding, fix)
    for epoch in deserted:
        run = epochs[epoch]
        finding = f"run {shown(run)} has no process left, and keeps {amount(sizes[epoch])} here"
        fix = f"if it will not be resumed: rl-transport delete --run {shlex.quote(run)}"
        yield result("leftover files", "warning", finding, fix)
    if not (strangers or deserted):
        yield result("leftover files", "ok", "none")
