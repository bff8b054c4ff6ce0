"""A real PostgreSQL server on loopback, which asks for a password."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import eventually, free_port

PASSWORD = "hunter-two"


class Postgres:
    def __init__(self):
        found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb") or [""])
        assert found, "the tests need PostgreSQL's initdb; scripts/test gets it"
        programs = Path(found).resolve().parent
        self.directory = Path(tempfile.mkdtemp(prefix="rlt-postgres-"))
        self.port = free_port()
        (self.directory / "password").write_text(PASSWORD)
        how = {"cwd": self.directory}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            nobody = pwd.getpwnam("nobody")
            how.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])
            for path in (self.directory, self.directory / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N"
        subprocess.run([programs / "initdb", *options.split()], check=True, **how)
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen([programs / "postgres", "-D", "data", *address], **how)
        eventually(self._answers, 60)

    def url(self, database, password=PASSWORD):
        return f"postgresql+psycopg://tester:{password}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(
            self.url("postgres").replace("+psycopg", ""), autocommit=True
        ) as admin:
            admin.execute(statement)

    def _answers(self):
        assert self.process.poll() is None
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
        shutil.rmtree(self.directory)
