"""Strikes a run with faults during traffic, heals and drains it, and checks what happened."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import rl_transport as rt
from scripts.chaos_run import sabotage
from scripts.chaos_run.audit import audit
from scripts.chaos_run.checker import check
from scripts.chaos_run.client import DRAINING, STOPPING, Client
from scripts.chaos_run.crew import Clock, Crew, Setup
from scripts.chaos_run.faults import Faults
from scripts.chaos_run.history import OTHER_HOST, History, Journal, read_journals
from scripts.chaos_run.report import report
from scripts.chaos_run.roles import open_objects
from scripts.chaos_run.server import RUN, Server


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="strike for at least this long (default 60)")
    parser.add_argument("--faults", type=int, default=0, help="and until this many have landed")
    parser.add_argument("--items", type=int, default=0, help="and until this many are confirmed")
    parser.add_argument("--pace", type=float, default=0.15, help="mean seconds between faults")
    parser.add_argument("--cluster", action="store_true", help="on a Cluster, with failovers")
    parser.add_argument("--without", choices=sabotage.EDITS, help="take a safeguard out")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds is None:
        options.seconds = 0 if options.faults or options.items else 60
    if not (0 <= options.seconds < 1e9 and options.faults >= 0 and options.items >= 0):
        parser.error("--seconds, --faults and --items must be finite and not negative")
    if not 0 < options.pace < 60:
        parser.error("--pace must be between 0 and 60")
    if options.without and (missing := sabotage.unmatched(options.without)):
        parser.error(f"the library's Lua no longer has {missing}; update {sabotage.__file__}")
    return options


def start_again_with_tmpfs(directory: Path) -> None:
    """Returns only if that is not permitted here."""
    mount = 'mount -t tmpfs -o size=128m tmpfs "$0" && exec "$@"'
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    namespace = [*unshare, "sh", "-c", mount, str(directory / "shm")]
    if shutil.which("unshare") and subprocess.run([*namespace, "true"]).returncode == 0:
        program = [sys.executable, "-m", __package__, *sys.argv[1:], "--inside", str(directory)]
        os.execvp("unshare", namespace + program)
    print("A private tmpfs is not permitted here, so shared memory will not be filled.")


def budget_episodes(server: Server, max_bytes: str) -> None:
    with rt.connect(server.url, RUN) as run:
        open_objects(run)["pushed"].configure(max_bytes=max_bytes)


def play(options: argparse.Namespace, directory: Path, history: History) -> float:
    """Returns for how long faults have struck."""
    clock, shm = Clock(), directory / "shm"
    with contextlib.ExitStack() as stack:
        server = Server(directory, is_cluster=options.cluster)
        stack.callback(server.close)
        server.start()
        budget_episodes(server, "1MB")
        replicas = int(options.cluster)
        crew = Crew(
            Setup(server.proxied_url, directory, options.seed, options.without, replicas), clock
        )
        stack.callback(crew.close)
        for post in crew.posts:
            crew.start(post)
        faults = Faults(options.seed, options.pace, clock, crew, server, options.inside and shm)
        started = clock.now
        while not crew.hangs and (
            clock.now - started < options.seconds
            or faults.landed.total() < options.faults
            or crew.items < options.items
        ):
            clock.tick()
            crew.watch()
            faults.go_on()
            faults.strike()
        while not faults.healed:
            clock.tick()
            faults.go_on()
        seconds = clock.now - started
        crew.board.phase.value = STOPPING
        budget_episodes(server, "1GB")  # no trainer can get past a worker that has stopped
        crew.wait_for(drainers=False)
        crew.board.phase.value = DRAINING
        crew.wait_for(drainers=True)
        history.faults, history.hangs = dict(faults.landed), crew.hangs
        history.pauses = faults.pauses
        auditor = Client(Journal(directory / "auditor.jsonl"), crew.board, 0, 0, options.seed)
        audit(server, shm, auditor, clock, history)
    return seconds


def main() -> int:
    options = parse()
    if (directory := options.inside) is None:
        directory = Path(tempfile.mkdtemp(prefix="rlt-chaos-"))
        (directory / "shm").mkdir()
        (directory / OTHER_HOST).mkdir()
        start_again_with_tmpfs(directory)
    os.environ["RL_TRANSPORT_SHM_DIR"] = str(directory / "shm")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Seed {options.seed}; journals in {directory}, kept if anything is found", flush=True)
    history = History()
    seconds = play(options, directory, history)
    read_journals(directory, history)
    findings = check(history)
    print(*report(history, findings, seconds), sep="\n")
    if findings:
        (directory / "ending.json").write_text(json.dumps([history.stats, history.leftovers]))
        return 1
    if options.inside:
        subprocess.run(["umount", "--lazy", directory / "shm"], check=True)
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
