"""Reading a URL. Nothing that could be part of a password is ever repeated in a message."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from rl_transport._base.arguments import text

_DATABASE = re.compile(r"[0-9]{1,9}")
DEFAULT_URL = "redis://127.0.0.1:6379"

_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = {*_TLS_FILES, "ssl_cert_reqs", "ssl_password"}
# Options of redis-py that this library decides for itself.
_IGNORED_OPTIONS = {
    "protocol",
    "decode_responses",
    "health_check_interval",
    "max_connections",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
}
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.\-]*))(?::([0-9]{1,5}))?")


class Node(NamedTuple):
    """One server process. A Unix socket has its path as `host` and no port."""

    host: str
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return self.host if self.port is None else f"{host}:{self.port}"


@dataclass(frozen=True)
class Address:
    """A server's URL, taken apart."""

    url: str = field(repr=False)
    scheme: str
    nodes: tuple[Node, ...]
    service: str | None
    db: int
    login: dict[str, str] = field(repr=False)
    sentinel_login: dict[str, str] = field(repr=False)
    tls: dict[str, Any] | None = field(repr=False)

    def __str__(self) -> str:
        path = "".join(f"/{part}" for part in (self.service, self.db) if part)
        return f"{self.scheme}://{','.join(map(str, self.nodes))}{path}"


def parse_address(url: str | None) -> Address:
    if url is None:
        url = os.environ.get("RL_TRANSPORT_URL") or DEFAULT_URL
    parts = _split(text("url", url).strip())
    if parts is None or parts.scheme not in _SCHEMES or "://" not in url:
        raise ValueError(
            "the URL must look like redis://host:6379, rediss://host:6379, unix:///path/to.sock "
            "or redis+sentinel://host:26379/service"
        )
    on_socket, has_sentinel = parts.scheme == "unix", parts.scheme.endswith("+sentinel")
    options = dict(parse_qsl(parts.query))
    stray = "".join(options) + ("" if on_socket else parts.path)
    if parts.fragment or "@" in stray or ("@" in parts.query and "password=" not in parts.query):
        raise ValueError("the URL's password has a /, ? or # in it; percent-encode it")

    path = [] if on_socket else [unquote(part) for part in parts.path.split("/") if part]
    if has_sentinel and not path:
        raise ValueError("a Sentinel URL names its service: redis+sentinel://host:26379/service")
    service = path.pop(0) if has_sentinel else None
    db = options.pop("db", "/".join(path) or "0")
    if not _DATABASE.fullmatch(db):
        raise ValueError("the URL's path must be a database number")

    login = _take_login(options, "")
    for key, value in (("username", parts.username), ("password", parts.password)):
        if value:
            login[key] = unquote(value)
    sentinel_login = _take_login(options, "sentinel_")
    tls = _take_tls(options) if parts.scheme.startswith("rediss") else None
    if options.keys() - _IGNORED_OPTIONS:
        raise ValueError(
            "the URL has an unknown option; known are db, username, password, sentinel_username, "
            f"sentinel_password and, with rediss, ssl_check_hostname, "
            f"{', '.join(sorted(_TLS_OPTIONS))}"
        )

    hosts = parts.netloc.rpartition("@")[2]
    if on_socket and (hosts or not parts.path):
        raise ValueError("a Unix socket URL has three slashes: unix:///path/to.sock")
    nodes = [Node(unquote(parts.path), None)] if on_socket else _nodes(hosts, has_sentinel)
    return Address(url, parts.scheme, tuple(nodes), service, int(db), login, sentinel_login, tls)


def _take_login(options: dict[str, str], prefix: str) -> dict[str, str]:
    keys = ("username", "password")
    return {key: options.pop(prefix + key) for key in keys if prefix + key in options}


def _take_tls(options: dict[str, str]) -> dict[str, Any]:
    tls: dict[str, Any] = {key: options.pop(key) for key in _TLS_OPTIONS & options.keys()}
    for key in _TLS_FILES:
        if key in tls and not os.path.isfile(tls[key]):
            raise ValueError(f"the URL's {key} names no file on this host")
    if tls.get("ssl_cert_reqs", "required") not in ("none", "optional", "required"):
        raise ValueError("the URL's ssl_cert_reqs must be none, optional or required")
    checked = options.pop("ssl_check_hostname", "true").lower() not in ("false", "no", "0")
    tls["ssl_check_hostname"] = checked and tls.get("ssl_cert_reqs") != "none"
    return tls


def _split(url: str) -> SplitResult | None:
    try:
        return urlsplit(url)
    except ValueError:  # its message quotes the URL
        return None


def _nodes(hosts: str, has_sentinel: bool) -> list[Node]:
    nodes = []
    for host in hosts.split(","):
        match = _HOST.fullmatch(host)
        port = int(match[3] or (26379 if has_sentinel else 6379)) if match else 0
        if match is None or not 0 < port < 2**16:
            raise ValueError("the URL has no valid host and port (1 to 65535)")
        nodes.append(Node(match[1] or match[2] or "127.0.0.1", port))
    return nodes
