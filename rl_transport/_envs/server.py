"""The process that holds environments and answers a pool's requests."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rl_transport._arguments import integers
from rl_transport._codec import Frame
from rl_transport._envs.mail import CALL, FAILED, RESET, Correspondent
from rl_transport._envs.spaces import register_spaces
from rl_transport._errors import CodecError
from rl_transport._items import Item
from rl_transport._payload.reader import Reading
from rl_transport._run.link import traceback_of
from rl_transport._run.run import Run
from rl_transport._run.waiting import Wait


def serve_env(
    run: Run,
    make_env: Callable[..., Any],
    ids: Iterable[int],
    *,
    name: str = "envs",
    via: str = "auto",
) -> None:
    """Make one environment for each id, and serve them until their `EnvPool` closes.

    `make_env` gets the id if it requires an argument. An environment's exception goes to the pool,
    and serving goes on. A later call for one of the same ids takes over; this one then raises
    `LeaseLost`.
    """
    numbers = integers("ids", ids)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError("ids must hold at least one id and none twice")
    try:
        inspect.signature(make_env).bind()
    except TypeError:
        inspect.signature(make_env).bind(0)
        takes_id = True
    else:
        takes_id = False
    fields = {"role": "server", "ids": " ".join(map(str, numbers))}
    with (
        _Server(run, name, {}, fields, reads=True, via=via) as server,
        contextlib.ExitStack() as made,
    ):
        envs = {}
        for number in numbers:
            env = envs[number] = make_env(number) if takes_id else make_env()
            if hasattr(env, "close"):
                made.callback(env.close)
        register_spaces()
        server.serve(envs)


def _perform(env: Any, kind: int, argument: Any) -> Any:
    if kind == RESET:
        observation, info = env.reset(**argument)
        return observation, 0.0, False, False, info
    if kind == CALL:
        name, arguments, keywords = argument
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private")
        found = (
            env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
        )
        return found(*arguments, **keywords) if callable(found) else found
    observation, reward, terminated, truncated, info = env.step(argument)
    return observation, reward, terminated, truncated, info


class _Server(Correspondent):
    def serve(self, envs: Mapping[int, Any]) -> None:
        def describe(elapsed: str) -> str:
            return f"no pool has asked anything of {self._title} for {elapsed}"

        while True:
            seat, wait = self._seated(), Wait(None)
            signal = self._signal("data", f"mail:{seat.member.id}", counter="server_wait_us")
            for _ in wait.rounds(signal, describe):
                if (mail := self._collect(signal, Reading(), wait, None)) is None:
                    continue
                if mail.finished_at >= int(seat.fields["opened"]):
                    return
                for message in mail.messages:
                    if not isinstance(message, Item):
                        raise message
                    self._post({"pool": self._answer(envs, message.value)}, wait)
                if mail.messages or seat is not self._seat:
                    break

    def _answer(self, envs: Mapping[int, Any], requests: list[Any]) -> Frame:
        replies = []
        for number, ticket, kind, argument in requests:
            try:
                replies.append((number, ticket, kind, _perform(envs[number], kind, argument)))
            except Exception as error:
                replies.append((number, ticket, FAILED, traceback_of(error)))
        with contextlib.suppress(CodecError):
            return self._encode(replies)
        for index, (number, ticket, _, result) in enumerate(replies):
            try:
                self._encode(result)
            except CodecError as error:
                replies[index] = number, ticket, FAILED, traceback_of(error)
        return self._encode(replies)
