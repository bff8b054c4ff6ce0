"""Processes that have torch, start at once, and do what a test tells them."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback

from tests.support import Child


def _serve(pipe, environment, arguments):
    from tests.cuda.actor import Actor

    os.environ.update(environment)
    actor = Actor(*arguments)
    while True:
        action, arguments, options = pipe.recv()
        try:
            if isinstance(action, str):
                pipe.send((getattr(actor, action)(*arguments, **options), None))
            else:
                pipe.send((action(actor, *arguments, **options), None))
        except Exception as error:
            pipe.send((traceback.format_exc(), type(error)))


def _fork_on_request(pipe):
    """Imports torch once. It never starts CUDA, so its children can."""
    importlib.import_module("tests.cuda.actor")
    while True:
        request = pipe.recv()
        if isinstance(request, int):
            os.kill(request, signal.SIGKILL)
            pipe.send(os.waitpid(request, 0))
        elif pid := os.fork():
            request[0].close()
            pipe.send(pid)
        else:
            try:
                pipe.close()
                _serve(*request)
            except EOFError:
                pass
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)


def start_nursery(**environment):
    return Child(_fork_on_request, (), {"OMP_NUM_THREADS": "1", **environment})


class Process:
    """An Actor in a process: `process.method(...)`, or `process.do(function, ...)`."""

    def __init__(self, nursery, environment, arguments):
        self._nursery = nursery
        self._pipe, theirs = multiprocessing.Pipe()
        with contextlib.closing(theirs):
            nursery.send((theirs, environment, arguments))
            self.pid = nursery.receive()

    def do(self, action, *arguments, **options):
        self._pipe.send((action, arguments, options))
        assert self._pipe.poll(90), f"{action} has not returned"
        result, error = self._pipe.recv()
        if error is not None:
            raise error(result)
        return result

    def __getattr__(self, name):
        return lambda *arguments, **options: self.do(name, *arguments, **options)

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if not self._pipe.closed:
            self._nursery.send(self.pid)
            self._nursery.receive()
            self._pipe.close()
