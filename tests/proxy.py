"""A loopback proxy for one Redis server that cuts or ignores connections at chosen commands."""

import contextlib
import socket
import threading

import hiredis

BEFORE = "before"
"""The server never sees the command."""
AFTER = "after"
"""The command runs, and its reply never arrives."""
LATE = "late"
"""The client is cut off, and the command waits for `deliver_late`."""
SILENCE = "silence"
"""The proxy goes silent, as by `go_silent`, before the server has seen the command."""


def calls(script):
    """Matches the commands that run one of the library's scripts."""
    twins = [script, *filter(None, [script.common])]
    return lambda command: command[0] == b"EVALSHA" and command[1] in [each.sha for each in twins]


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Proxy:
    """`rule(command)` sees each command, as a list of bytes, and returns where to cut or None."""

    def __init__(self, port):
        self.rule = lambda command: None
        self.rewrite = lambda reply: reply
        self.cuts = 0
        self._port = port
        self._is_down = False
        self.is_silent = False
        self._deaf = set()
        self._late = []
        self._clients = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_once(self, where, matches):
        armed = [where]
        self.rule = lambda command: armed.pop() if armed and matches(command) else None

    def deliver_late(self):
        """Let the commands that were held back reach the server. Returns their replies."""
        replies = []
        while self._late:
            command = self._late.pop(0)
            with socket.create_connection(("127.0.0.1", self._port)) as server:
                server.sendall(hiredis.pack_command(tuple(command)))
                replies.append(server.recv(2**16))
        return replies

    def go_down(self):
        self._is_down = True
        _hang_up(*list(self._clients))

    def come_up(self):
        self._is_down = False

    def go_silent(self):
        """From now on, accept connections and read from them, but pass nothing on either way."""
        self.is_silent = True

    def deafen(self):
        """Pass nothing on for present connections, and leave them open. New ones work."""
        self._deaf.update(list(self._clients))

    def close(self):
        self.go_down()
        _hang_up(self._listener)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _ignores(self, client):
        return self.is_silent or client in self._deaf

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with contextlib.suppress(OSError), client:
            if not self._is_down:
                self._relay(client)
        self._clients.discard(client)

    def _relay(self, client):
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = threading.Event()
            replies = threading.Thread(
                target=self._pass_replies, args=(server, client, doomed), daemon=True
            )
            replies.start()
            try:
                self._pass_commands(client, server, doomed)
            finally:
                _hang_up(client, server)
                replies.join()

    def _pass_commands(self, client, server, doomed):
        parser = hiredis.Reader()
        while data := client.recv(2**18):
            parser.feed(data)
            while command := parser.gets():
                if self._ignores(client):
                    continue
                with self._lock:
                    where = self.rule(command)
                    self.cuts += where is not None
                if where == SILENCE:
                    self.go_silent()
                    continue
                if where == LATE:
                    self._late.append(command)
                if where in (BEFORE, LATE):
                    return
                if where == AFTER:
                    doomed.set()
                server.sendall(hiredis.pack_command(tuple(command)))

    def _pass_replies(self, server, client, doomed):
        with contextlib.suppress(OSError):
            while data := server.recv(2**18):
                # With these nothing has been done yet, and the real call comes next.
                if doomed.is_set() and not data.startswith((b"-NOSCRIPT", b"*1\r\n$4\r\nrare")):
                    break
                if not self._ignores(client):
                    client.sendall(self.rewrite(data))
        _hang_up(client, server)
