"""Joining a run. This puts the layers below together."""

import functools

from rl_transport._base.arguments import byte_size, flag, integer, seconds
from rl_transport._base.environment import given_or_from_environment, run_name
from rl_transport._base.operations import operation
from rl_transport._base.text import log
from rl_transport._payload.payloads import Payloads
from rl_transport._run.membership import Membership, Options
from rl_transport._run.run import Run
from rl_transport._server.address import parse_address
from rl_transport._server.durability import Durability
from rl_transport._server.names import checked_name
from rl_transport._server.server import Server

_CONNECT_SECONDS = 3.0


@operation
def connect(
    url: str | None = None,
    run: str | None = None,
    *,
    heartbeat_timeout: float = 30.0,
    reconnect_timeout: float = 60.0,
    allow_pickle: bool = False,
    max_gpu_bytes: int | str = "4GiB",
    confirm_replicas: int = 0,
    confirm_disk: bool = False,
    role: str | None = None,
    connect_timeout: float = _CONNECT_SECONDS,
    replacement_timeout: float | None = None,
) -> Run:
    """Join the run of that name, creating it if need be.

    Without `url`, the server is the one in $RL_TRANSPORT_URL, or else the one on local port 6379.
    The first attempt to reach it goes on for `connect_timeout`. Without `run`, the name is that in
    $RL_TRANSPORT_RUN, or else "default". `role` is this process's name in status and errors,
    by default $RL_TRANSPORT_ROLE.
    When all writers have failed, a reader waits `replacement_timeout` for a new one before it
    raises `WorkerFailed`. The default is $RL_TRANSPORT_REPLACEMENT_TIMEOUT, or else 0.
    When this process has been silent for `heartbeat_timeout` it loses its leases and, unless it is
    known to be running, is taken for dead. Calls keep trying for `reconnect_timeout` when the
    server goes away, and then raise `Unavailable`.
    `allow_pickle` lets values travel that the codec does not know; reading one can run any code.
    `max_gpu_bytes` caps the memory that this member takes on each GPU to share its tensors.
    A write counts as confirmed only once `confirm_replicas` replicas have it and, with
    `confirm_disk`, once it is in the append-only file of the server and of those replicas.
    """
    name = checked_name("run", run_name(run))
    role = given_or_from_environment("role", role)
    role = None if role is None else checked_name("role", role)
    connect_timeout = seconds("connect_timeout", connect_timeout)
    waits = given_or_from_environment("replacement_timeout", replacement_timeout, float)
    replacement_timeout = min(seconds("replacement_timeout", 0 if waits is None else waits), 1e8)
    heartbeat_timeout = min(seconds("heartbeat_timeout", heartbeat_timeout, 0.1), 1e8)
    flag("allow_pickle", allow_pickle)
    max_gpu_bytes = byte_size("max_gpu_bytes", max_gpu_bytes)
    durability = Durability(integer("confirm_replicas", confirm_replicas), bool(confirm_disk))
    server = Server(parse_address(url), seconds("reconnect_timeout", reconnect_timeout), durability)
    reconnect = functools.partial(
        connect,
        server.address.url,
        name,
        heartbeat_timeout=heartbeat_timeout,
        reconnect_timeout=server.reconnect_timeout,
        allow_pickle=allow_pickle,
        max_gpu_bytes=max_gpu_bytes,
        confirm_replicas=durability.replicas,
        confirm_disk=durability.disk,
        role=role,
        connect_timeout=connect_timeout,
        replacement_timeout=replacement_timeout,
    )
    make_payloads = functools.partial(Payloads, max_gpu_bytes=max_gpu_bytes)
    options = Options(heartbeat_timeout, allow_pickle, role, replacement_timeout)
    membership = Membership(server, name, options, make_payloads, reconnect)
    try:
        # A server that has never answered is more likely mistyped than restarting, so by default
        # this is short. A `reconnect_timeout` that is shorter still also holds here.
        is_default = connect_timeout == _CONNECT_SECONDS
        patience = min(server.reconnect_timeout, connect_timeout) if is_default else connect_timeout
        server.retrying(lambda timeout: None, patience=patience)
        durability.check(server.topology.info)
        membership.member()
        _warn_of_eviction(server)
        return Run(membership)
    except BaseException:
        membership.close_unasked(None)
        raise


def _warn_of_eviction(server: Server) -> None:
    policy = server.topology.info.get("maxmemory_policy", "")
    if policy.startswith("allkeys") and server.topology.info.get("maxmemory") != "0":
        log.warning(
            "Redis at %s has maxmemory-policy %s, so it may evict stored data unnoticed; "
            "set it to noeviction",
            server.address,
            policy,
        )
