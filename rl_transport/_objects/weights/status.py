"""The part that weights have in a run's status."""

from collections.abc import Iterator
from typing import Any

from rl_transport._base.text import amount, shown
from rl_transport._objects.weights import manifest as m
from rl_transport._payload import chunks
from rl_transport._payload.record import Location, unpack_record
from rl_transport._run.conditions import Data
from rl_transport._run.member import Member
from rl_transport._run.object_status import Clause, ObjectStatus, Preview, Row, Topic
from rl_transport._run.scripts import fields_of
from rl_transport._values import zstd
from rl_transport._values.codec.builder import dtype_of
from rl_transport._values.codec.decoder import read
from rl_transport._values.codec.outline import LEFT_OUT
from rl_transport._values.codec.sketch import Sketch, StandIn, dtype_name

_MOST_VERSIONS, _MOST_HOSTS = 8, 4


class WeightsStatus(ObjectStatus, kind="weights"):
    """Adds the stored `versions`, and tells which one each member has and how far it lags."""

    item_noun = "version"
    stores_items = False
    seat_numbers = ("version", "ordinal")
    member_keys = ("weights", "lag")

    def complete(self, contents: list[Any]) -> None:
        members = {member["id"]: member for member in self.status["members"]}
        self.entry["versions"] = _versions(contents, self.entry["handles"], members)
        self._add_lags(members)

    def _add_lags(self, members: dict[str, Data]) -> None:
        """Notes for each member the version that it has, and how many have been published since.

        That is the newest version of any of its handles, since others may read on the side.
        """
        readers = []
        for handle in self.entry["handles"]:
            ordinal = handle.pop("ordinal", None)
            if "version" in handle and handle["member"] in members:
                if ordinal is None:  # a seat need not have one, and then only labels compare
                    lag = self.stats.get("version", handle["version"]) - handle["version"]
                else:
                    lag = self.stats["produced"] - ordinal
                readers.append((max(0, lag), handle))
        for lag, handle in sorted(readers, key=lambda reader: reader[0]):
            member = members[handle["member"]]
            member["weights"].setdefault(self.name, handle["version"])
            member["lag"].setdefault(self.name, lag)

    def _max_lag(self) -> int:
        lags: list[int] = [member["lag"].get(self.name, 0) for member in self.status["members"]]
        return max(lags, default=0)

    def is_pending(self, wait: Data) -> bool:
        stats = self.stats
        if wait["for"] == "readers" or "from_earlier_launch" in stats:
            return True
        return not stats["items"] or ("number" in wait and stats["version"] < wait["number"])

    def clauses(self) -> Iterator[Clause]:
        for wait in self.pending_waits():
            if wait["for"] == "readers":
                readers = f"{wait['number']} readers to load {self.title}"
                yield Topic.TRAINER_WAITS, f"the trainer waits for {readers}"
            elif "from_earlier_launch" in self.stats:
                yield Topic.READERS_WAIT, f"a reader waits for this launch's first {self.title}"
            elif self.stats["items"]:
                wanted = f"v{wait['number']} of {self.title}, which are at v{self.stats['version']}"
                yield Topic.READERS_WAIT, f"a reader waits for {wanted}"
            else:
                yield Topic.READERS_WAIT, f"a reader finds no {self.title} to read"

    @staticmethod
    def run_clauses(status: Data) -> Iterator[Clause]:
        """Names the one worker that is furthest behind, of those that are storing episodes."""
        behind = [
            (lag, name, worker)
            for worker in status["workers"]
            for name, lag in worker["lag"].items()
            if lag and worker["activity"] in ("advancing", "slow")
        ]
        if behind:
            _, name, worker = max(behind, key=lambda each: each[0])
            stats = {o["name"]: o["stats"] for o in status["objects"] if o["kind"] == "weights"}
            has = f"{shown(name)} v{worker['weights'][name]} (latest v{stats[name]['version']})"
            yield Topic.WORKERS_BEHIND, f"worker {worker['worker']} is behind, on {has}"

    def cells(self) -> Row:
        return {"LAG": f"{lag} behind" if (lag := self._max_lag()) else ""}

    def detail_rows(self) -> Iterator[Row]:
        return map(_version_row, self.entry["versions"][-_MOST_VERSIONS:])

    def flat_stats(self) -> Data:
        return {**self.stats, "max_lag": self._max_lag()}

    def room_needed(self) -> int:
        newest = self.entry["versions"][-1]["bytes"] if self.entry["versions"] else 0
        count = self.entry["settings"]["keep"] + 1 + self.stats.get("retained", 0)
        return int(max(self.stats["bytes"], count * newest))

    def advice_on_room(self) -> str:
        return advice_on_room(self.stats, self.entry["settings"])

    @staticmethod
    def preview(member: Member, record: bytes) -> Preview | None:
        """From the manifest, which is never left in a slot. None for a version of one record."""
        data: Any = unpack_record(record)[-1]
        if isinstance(data, Location):
            (data,) = chunks.read(member, [(data, None)]) if data.carrier == "redis" else (None,)
        if data is None or not zstd.is_compressed(data):
            return None
        manifest = m.manifest_from(m.unpack(data))
        carriers = {piece.slot.partition(":")[0] or "redis" for piece in manifest.pieces}
        return Preview(
            min(carriers, default="redis"), m.size_of(manifest), _nested(manifest.fields)
        )


def advice_on_room(stats: Data, settings: Data) -> str:
    keep, retained = settings["keep"], stats.get("retained", 0)
    ways = [f"lower keep from {keep}"] if keep > 1 else []
    ways += [f"release some of the {retained} retained versions"] if retained else []
    ways += [] if settings.get("delta") else ["set delta=True"]
    return (
        "Weights need room for up to keep + 1 whole versions, and one more for each that is "
        f"retained or open{'; to need less, ' if ways else ''}{' or '.join(ways)}"
    )


def _versions(contents: list[Any], handles: list[Data], members: dict[str, Data]) -> list[Data]:
    """The stored versions of weights. A member's id starts with the tag of its host."""
    listed, flat = contents
    hosts = {key[:8]: each["host"] for key, each in members.items() if each["state"] == "alive"}
    on_hosts = {tag: set(serials.split()) for tag, serials in fields_of(flat).items()}
    versions = []
    for serial, is_retained, entry in sorted(listed):
        label, size, _, *of_pieces = entry.decode().split()
        size, cost, writers_host = of_pieces or (size, size, "-")
        if of_pieces:
            tags = {tag for tag in on_hosts if serial.decode() in on_hosts[tag]} | {writers_host}
        else:  # a single record is kept only by the processes that have read it
            tags = {each["member"][:8] for each in handles if each.get("version") == int(label)}
        versions.append(
            {
                "version": int(label),
                "bytes": int(size),
                "cost": int(cost),
                "retained": bool(is_retained),
                "hosts": sorted(hosts[tag] for tag in tags & hosts.keys()),
            }
        )
    return versions


def _version_row(version: Data) -> Row:
    notes = [f"cost {amount(version['cost'])}", *["retained"] * version["retained"]]
    if hosts := version["hosts"]:
        names = ", ".join(map(shown, hosts)) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"
        notes.append(f"on {names}")
    return {
        "OBJECT": f"  v{version['version']}",
        "KIND": "version",
        "BYTES": amount(version["bytes"]),
        "NOTE": ", ".join(notes),
    }


def _nested(fields: list[m.Field]) -> Any:
    dicts: dict[tuple[str, ...], dict[Any, Any]] = {}
    for field in fields:
        keys = read(field.path, Sketch(None))
        path, value = tuple(map(repr, keys)), _sketch_of(field)
        if field.form == m.DICT:
            dicts[path] = value
        if keys:
            dicts[path[:-1]][keys[-1]] = value
        else:
            whole = value
    return whole


def _sketch_of(field: m.Field) -> Any:
    class Completed(Sketch):
        def registered(self, name: Any, state: Any) -> Any:
            is_leaf = name == LEFT_OUT
            return _stand_in(field.leaves[state]) if is_leaf else super().registered(name, state)

    if field.form == m.LEAF:
        return _stand_in(field.leaves[0])
    if field.form == m.LONG_OUTLINE:
        return StandIn("value", {"bytes": sum(leaf.size for leaf in field.leaves)})
    return read(field.outline, Completed(None))


def _stand_in(leaf: m.Leaf) -> StandIn:
    if leaf.type == m.ARRAY:
        dtype = "structured" if isinstance(leaf.dtype, bytes) else dtype_name(dtype_of(leaf.dtype))
        return StandIn("ndarray", {"dtype": dtype, "shape": list(leaf.shape)})
    details = {"dtype": leaf.dtype, "shape": list(leaf.shape), "gpu": leaf.gpu is not None}
    return StandIn("Tensor" if leaf.type == m.TENSOR else "Parameter", details)
