"""Certificates, and a master with two replicas behind Sentinels."""

import subprocess

from tests.support import RedisProcess, eventually, free_port, server_program

SERVICE = "rollouts"


def make_certificate(directory, name):
    """A self-signed certificate for 127.0.0.1, which is its own authority, and its key."""
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [*request.split(), *names, "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def tls_options(certificate, key, client_authority=None):
    return [
        *("--tls-cert-file", certificate, "--tls-key-file", key),
        *("--tls-ca-cert-file", client_authority or certificate),
        *("--tls-auth-clients", "yes" if client_authority else "no"),
    ]


class Sentinel(RedisProcess):
    """It has a quorum by itself, and is slow to suspect its master until told to `hurry`."""

    def __init__(self, directory, master_port, *options, password=None, master_password=None):
        self._lines = [
            f"sentinel monitor {SERVICE} 127.0.0.1 {master_port} 1",
            f"sentinel down-after-milliseconds {SERVICE} 600000",
            f"sentinel failover-timeout {SERVICE} 5000",
            *([f"sentinel auth-pass {SERVICE} {master_password}"] if master_password else []),
        ]
        super().__init__(directory, *options, password=password)
        for period in ("info", "ping", "publish", "tilt"):  # seconds each, by default
            self.ask("DEBUG", f"{period}-period", 200)

    def start(self):
        (self.directory / "sentinel.conf").write_text("\n".join(self._lines) + "\n")
        address = ["--bind", "127.0.0.1", "--port", str(self.port), "--logfile", "log"]
        self.process = subprocess.Popen(
            [server_program(), "sentinel.conf", "--sentinel", *address, *self.options],
            cwd=self.directory,
        )
        eventually(self._answers)

    def ask(self, *words):
        return self.client.execute_command("SENTINEL", *words)

    def master_port(self):
        return int(self.ask("GET-MASTER-ADDR-BY-NAME", SERVICE)[1])

    def ready_replicas(self):
        replicas = [dict(zip(r[::2], r[1::2], strict=True)) for r in self.ask("REPLICAS", SERVICE)]
        return sum(replica[b"master-link-status"] == b"ok" for replica in replicas)

    def hurry(self):
        self.ask("SET", SERVICE, "down-after-milliseconds", 1500)


class Replicated:
    """A master and two replicas, so that one replica is left after a failover."""

    def __init__(self, start_redis, start_sentinel):
        quick = ("--repl-diskless-sync-delay", 0, "--repl-backlog-size", "64mb")
        self.master = start_redis(*quick)
        follow = ("--replicaof", "127.0.0.1", self.master.port)
        self.replicas = [start_redis(*quick, *follow) for _ in range(2)]
        self.sentinel = start_sentinel(self.master.port)
        eventually(lambda: self.sentinel.ready_replicas() == 2, 60)
        # Nothing listens at the first address, as if that Sentinel had failed too.
        sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}"
        self.url = f"redis+sentinel://{sentinels}/{SERVICE}"

    def stop_replication(self):
        """From now on, what the master is sent dies with it."""
        for replica in self.replicas:
            replica.client.config_set("masterauth", "keeps the replica out")
        self.master.client.execute_command("CLIENT", "KILL", "TYPE", "replica")

    def kill_master(self):
        self.master.kill()
        for replica in self.replicas:
            replica.client.config_set("masterauth", "")
        self.sentinel.hurry()

    def promoted(self):
        eventually(lambda: self.sentinel.master_port() != self.master.port, 90)
        return next(r for r in self.replicas if r.port == self.sentinel.master_port())
