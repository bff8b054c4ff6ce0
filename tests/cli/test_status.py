"""status, top and metrics, and what all commands have in common."""

import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rl_transport as rt
from tests.cli.support import HOSTILE, as_json, command, furnish, line_with
from tests.support import eventually

LOOKING = [["status"], ["top", "--count", 1], ["metrics", "--once"], ["doctor"], ["peek"]]


@pytest.mark.core
def test_status_shows_every_object(server, join, run_name):
    run = join()
    handles = furnish(run)
    output = command(server.url, "status", "--run", run_name)
    assert re.match(r"episodes episodes 3 \d+ B 2 GiB 3 0 inline", line_with("episodes", output))
    assert re.match(r"jobs queue 2 .* 3 0 [\d.]+ s 1 overflow inline", line_with("jobs", output))
    assert line_with("log", output) == "log group 2"
    assert line_with("reward", output) == "reward stage 2 no reader"
    assert line_with("train stage", output) == "train stage 0 no reader, 2 unready"
    assert line_with("memory", output).startswith("memory replay 1 ")
    assert line_with("policy", output).endswith(" v1")
    (status,) = as_json(server.url, "status", "--run", run_name)["runs"]
    assert status.keys() == run.status().keys() and len(status["objects"]) == len(handles)

    flat = rt.flat_stats(status)
    assert {type(value) for value in flat.values()} == {int, float}
    assert (flat["queue/jobs/waiting:log"], flat["members/alive"]) == (2, 1)


def test_data_published_to_another_run_is_found(start_redis, join):
    url = start_redis().url
    assert command(url, "status") == "The server has no runs.\n"
    with rt.connect(url, "a") as run:
        rt.RolloutPublisher(run, 0, 1).store(1)
    with pytest.raises(rt.Timeout):
        rt.TrainerFetcher(join(url, "b")).fetch([0], timeout=0)
    output = command(url, "status")
    assert "run a  (1 closed)\nno process is connected; 1 item is stored\n" in output
    assert "run b  (1 alive)" in output
    assert command(url, "status", "--run", "c", code=1).endswith("has no run c; it has a, b\n")


def test_looking_changes_nothing(start_redis, shm):
    server = start_redis()
    with rt.connect(server.url, "a") as run:
        handles = furnish(run)
        run.status()

    def read(key):  # reading a large hash can change the order in which it is dumped
        is_hash = server.client.type(key) == b"hash"
        return server.client.hgetall(key) if is_hash else server.client.dump(key)

    def contents():
        return {key: read(key) for key in server.client.keys("*")}, [*shm.iterdir()]

    before = contents()
    for words in LOOKING:
        command(server.url, *words, "--run", "a")
        command(server.url, *words, "--run", "absent", code=int(words[0] not in ("top", "metrics")))
    for handle in handles:
        command(server.url, "peek", handle.name, "--run", "a")
    assert contents() == before


@pytest.mark.parametrize("words", [*LOOKING, ["delete", "--run", "a"], ["serve"]])
def test_a_mistake_gets_one_line(words, tmp_path):
    output = command("redis://:se/cret@127.0.0.1:1", *words, code=2)
    assert re.fullmatch("Error: .*password.*\n", output) and "cret" not in output
    assert command(f"unix://{tmp_path}/none", *words, "--nonsense", code=2).count("\n") == 1


def test_a_server_that_is_not_there_gets_one_line(tmp_path):
    output = command(f"unix://{tmp_path}/none", "status", code=1)
    assert re.fullmatch("Error: cannot reach Redis at .*\n", output)


def test_names_and_tracebacks_stay_plain_text(start_redis, join):
    url = start_redis().url
    with pytest.raises(ValueError), rt.connect(url, HOSTILE) as run:
        publisher = rt.RolloutPublisher(run, 0, 1, name=HOSTILE, agent=HOSTILE)
        publisher.store({HOSTILE: HOSTILE})
        queue = rt.Queue(run, f"{HOSTILE}\ud800", groups=[HOSTILE])
        queue.put(1)
        raise ValueError("[red]x\x1b[2J\r\x07")
    for words in (["status"], ["top", "--count", 1], ["metrics", "--once"], ["peek", HOSTILE]):
        output = command(url, *words, "--run", HOSTILE, COLUMNS="300")
        assert "[bold]a\\" in output and ":smile:" in output
        assert output.replace("\n", "").isprintable()
    assert "ValueError: [red]x\\x1b[2J\\r\\x07" in command(url, "status")
    assert as_json(url, "status")["runs"][0]["run"] == HOSTILE
    families = text_string_to_metric_families(command(url, "metrics", "--once"))
    (waiting,) = next(each for each in families if each.name == "rl_transport_waiting").samples
    assert waiting.labels["group"] == '[bold]a\\x1b[31m\\n"{b}" :smile:'


@pytest.mark.parametrize("width", [40, 80, 200])
def test_top_fits_its_width(server, join, run_name, width):
    handles = furnish(join())
    words = ["top", "--run", run_name, "--count", 2, "--interval", 0.05]
    output = command(server.url, *words, COLUMNS=str(width))
    assert max(map(len, output.splitlines())) <= width
    assert ("PRODUCED" in output) == (width == 200) and output.count("OUT/S") == 2
    assert all(handle.name in output for handle in handles)


def test_top_shows_rates_in_a_terminal_and_gives_it_back(server, join, run_name):
    queue = rt.Queue(join(), "jobs")
    ours, theirs = pty.openpty()
    words = ["top", "--url", server.url, "--run", run_name, "--interval", "0.1"]
    process = subprocess.Popen(
        [sys.executable, "-m", "rl_transport", *words],
        stdin=theirs,
        stdout=theirs,
        env={**os.environ, "TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": "100", "LINES": "24"},
    )
    os.set_blocking(ours, False)
    seen = bytearray()

    def has_shown(text):
        queue.put(1)
        try:
            seen.extend(os.read(ours, 2**16))
        except BlockingIOError:
            return False
        return text.encode() in seen

    try:
        eventually(lambda: has_shown("█"), 60)
        process.terminate()
        eventually(lambda: has_shown("\x1b[?1049l"), 60)  # leaves the alternate screen
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_metrics_are_served_on_loopback_through_an_outage(start_redis, launch):
    server = start_redis()
    with rt.connect(server.url, "a") as run:
        handles = furnish(run)
    exporter = launch(
        sys.executable, "-m", "rl_transport", "metrics", "--url", server.url, "--port", 0
    )
    exporter.until("/metrics")
    address, port = re.search(r"http://127\.0\.0\.1:(\d+)/metrics", exporter.output).group(0, 1)

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {
            (sample.name.removeprefix("rl_transport_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    found = scrape()
    assert found["up",] == 1 and sum(key[0] == "items" for key in found) == len(handles)
    assert found["dropped_total", "queue", "jobs", "overflow", "a"] == 1
    assert found["via_total", "inline", "episodes", "episodes", "a"] == 3
    assert found["unready", "table", "rows", "a", "train"] == 2
    assert found["members", "a", "closed"] == 1
    assert "cannot listen" in command(server.url, "metrics", "--port", port, code=1)
    server.kill()
    assert scrape() == {("up",): 0}
    exporter.process.send_signal(signal.SIGINT)
    exporter.ends(130)


def test_metrics_names_the_missing_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert re.fullmatch(r".*rl_transport\[metrics\]'\n", command(server.url, "metrics", code=1))
