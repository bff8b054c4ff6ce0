"""The command that exports status to Prometheus."""

import signal
from collections.abc import Iterator
from typing import Any

import click

import rl_transport as rt
from rl_transport._run.object_status import STATUS_TYPES, ObjectStatus, Sample, objects_in
from rl_transport._tools.cli.common import any_run_option, observing, plain, statuses, url_option

_TOTALS = {
    *("produced", "consumed", "dropped", "via"),
    *(name for kind in STATUS_TYPES.values() for name in kind.totals),
}
_SPLIT = {"dropped": "reason", "via": "carrier"}
_HELP = {
    "up": "Whether the server has answered.",
    "members": "Processes of a run, by state.",
    "workers": "Publishers of episodes, by activity.",
    "launch_age_seconds": "Time since the run's latest launch began, by its state.",
    "lost_processes": "Processes of a role that have failed for good in the latest launch.",
    "worker_busy_seconds": "Time since a living worker began its present episode.",
    "worker_episode_seconds": "How long a living worker's episodes take, as a moving average.",
    "worker_weights_lag": "Versions by which a living worker's weights are behind.",
    "dropped": "Items dropped, by reason.",
    "via": "Values written, by carrier.",
    **{name: text for kind in STATUS_TYPES.values() for name, text in kind.metric_help.items()},
}


def _samples(status: dict[str, Any]) -> Iterator[Sample]:
    run = {"run": status["run"]}
    for key, value in rt.flat_stats(status).items():
        name, _, word = key.partition("/")
        if name in ("members", "workers"):
            yield name, {**run, "state" if name == "members" else "activity": word}, value
    if launch := status["launch"]:
        yield "launch_age_seconds", {**run, "state": launch["state"]}, launch["age"]
    for loss in status["losses"]:
        yield "lost_processes", {**run, "role": loss["role"]}, loss["lost"]
    for each in objects_in(status):
        for name, labels, value in (*_samples_of_stats(each), *each.samples()):
            yield name, {**run, "kind": each.kind, "name": each.name, **labels}, value
    for worker in status["workers"]:
        if worker["state"] == "alive":
            labels = {**run, "name": worker["episodes"], "agent": worker["agent"]}
            labels["worker"] = str(worker["worker"])
            yield "worker_busy_seconds", labels, worker["busy_for"]
            if worker["episode_seconds"] is not None:
                yield "worker_episode_seconds", labels, worker["episode_seconds"]
            for name, lag in worker["lag"].items():
                yield "worker_weights_lag", {**labels, "weights": name}, lag


def _samples_of_stats(each: ObjectStatus) -> Iterator[Sample]:
    for key, value in each.stats.items():
        name, has_part, part = key.partition(":")
        stem, _, word = name.partition("_")
        if has_part:
            yield name, {each.part_noun: part}, value
        elif stem in _SPLIT and word:
            yield stem, {_SPLIT[stem]: word}, value
        elif key != "dropped":  # the sum over its reasons
            yield name, {}, value


class _Collector:
    """Asks the server at each scrape, so nothing stale is ever served."""

    def __init__(self, observer: rt.Observer, run_name: str | None) -> None:
        self._observer, self._run_name = observer, run_name

    def collect(self) -> list[Any]:
        from prometheus_client import Metric

        try:
            found = statuses(self._observer, self._run_name)
            samples = [("up", {}, 1.0), *(each for status in found for each in _samples(status))]
        except rt.TransportError as error:
            click.echo(f"Error: {error}", err=True)
            samples = [("up", {}, 0.0)]
        families: dict[str, Metric] = {}
        for name, labels, value in samples:
            is_counter = name in _TOTALS or name.endswith("_wait_seconds")
            if name not in families:
                about = _HELP.get(name, f"An object's stats()['{name}'].")
                kind = "counter" if is_counter else "gauge"
                families[name] = Metric(f"rl_transport_{name}", about, kind)
            words = {label: plain(text) for label, text in labels.items()}
            families[name].add_sample(families[name].name + "_total" * is_counter, words, value)
        return list(families.values())


@click.command("metrics")
@url_option()
@any_run_option
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Where to listen. Whoever can reach it can read the metrics.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=9797,
    show_default=True,
    metavar="N",
    help="With 0, any that is free.",
)
@click.option("--once", is_flag=True, help="Print the metrics and end, instead of listening.")
def run_metrics(url: str | None, run_name: str | None, host: str, port: int, once: bool) -> None:
    """Serve the numbers of status to Prometheus, until Ctrl-C.

    While the server is away, rl_transport_up is 0. Needs the extra [metrics].
    """
    try:
        import prometheus_client as prometheus
    except ImportError:
        hint = "metrics needs prometheus-client: pip install 'rl_transport[metrics]'"
        raise click.ClickException(hint) from None
    with observing(url) as observer:
        statuses(observer, run_name)  # a mistyped URL should not look like an outage
        registry = prometheus.CollectorRegistry()
        registry.register(_Collector(observer, run_name))
        if once:
            return click.echo(prometheus.generate_latest(registry), nl=False)
        try:
            server, _ = prometheus.start_http_server(port, host, registry)
        except OSError as error:
            message = f"cannot listen on {plain(host)}, port {port}: {error.strerror}"
            raise click.ClickException(message) from None
        with server:
            where = f"[{host}]" if ":" in host else host
            click.echo(f"Serving http://{where}:{server.server_port}/metrics")
            while True:
                signal.pause()
