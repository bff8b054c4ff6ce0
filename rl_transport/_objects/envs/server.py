"""The process that holds environments and answers a pool's requests."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rl_transport._base.arguments import integers
from rl_transport._base.errors import CodecError, TransportError
from rl_transport._base.operations import operation
from rl_transport._objects.envs.attributes import answer, look_up
from rl_transport._objects.envs.mail import POOL, message_for, open_mail
from rl_transport._objects.envs.messages import (
    CALL,
    RESET,
    STEP,
    UNSEEDED,
    Request,
    pack_replies,
    unpack_requests,
)
from rl_transport._objects.envs.roster import OUTSIDE
from rl_transport._objects.envs.spaces import register_spaces
from rl_transport._payload.reader import Reading
from rl_transport._run.handle import Handle
from rl_transport._run.membership import traceback_of
from rl_transport._run.run import Run
from rl_transport._run.waiting import rounds
from rl_transport._values.codec import Frame
from rl_transport._values.containers import is_tensor
from rl_transport._values.items import Item

_PLAIN = frozenset({np.ndarray, int, float, bool, np.int64, np.int32, np.float32, np.float64})


@operation
def serve_env(
    run: Run,
    make_env: Callable[..., Any],
    ids: Iterable[int],
    *,
    name: str = "envs",
    via: str = "auto",
    compress: bool = False,
) -> None:
    """Make one environment for each id, and serve them until their `EnvPool` closes.

    `make_env` gets the id if it requires an argument. An environment's exception goes to the pool,
    and serving goes on. A later call for one of the same ids takes over; this one then raises
    `LeaseLost`.
    """
    serve(run, make_env, ids, OUTSIDE, name=name, via=via, compress=compress)


def serve(
    run: Run,
    make_env: Callable[..., Any],
    ids: Iterable[int],
    tag: str,
    *,
    name: str,
    via: str,
    compress: bool,
    shielded: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> None:
    """`shielded` keeps a request to stop from cutting a block short."""

    def close(env: Any) -> None:
        with shielded():
            env.close()

    numbers = integers("ids", ids)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError("ids must hold at least one id and none twice")
    wants_id = takes_id(make_env)
    fields = {"role": "server", "ids": " ".join(map(str, numbers)), "tag": tag}
    with (
        _Server(run, name, fields, via, compress) as server,
        contextlib.ExitStack() as made,
    ):
        envs = {}
        for number in numbers:
            with shielded():
                env = envs[number] = make_env(number) if wants_id else make_env()
                if hasattr(env, "close"):
                    made.callback(close, env)
        register_spaces()
        server.serve(envs)


def takes_id(make_env: Callable[..., Any]) -> bool:
    if callable(make_env):
        try:
            signature = inspect.signature(make_env)
        except ValueError:  # a class from an extension module may have none
            return False
        for arguments in ((), (0,)):
            with contextlib.suppress(TypeError):
                signature.bind(*arguments)
                return bool(arguments)
    raise TypeError(f"make_env must be a function of the id or of nothing, not {make_env!r}")


class _Server(Handle):
    """The handle with which `serve` reads its mailbox and posts the replies."""

    def __init__(
        self, run: Run, name: str, fields: Mapping[str, str], via: str, compress: bool
    ) -> None:
        self._client, self._inbox, self._writer = open_mail(run, name, fields, via, compress)
        self._latest = (b"", 0)

    @operation
    def serve(self, envs: Mapping[int, Any]) -> None:
        def describe(elapsed: str) -> str:
            return f"no pool has asked anything of {self._client.title} for {elapsed}"

        while True:
            seat = self._client.seat()
            signal, opened = self._inbox.open_signal(seat.id), int(seat.fields["opened"])
            while seat is self._client.last_seat:
                for _ in rounds(signal, describe):
                    messages, news, self._inbox.serial = self._inbox.collect(signal, Reading())
                    if news is not None and news.finished_at >= opened:
                        return
                    for ticket, message in messages:
                        if self._is_in_order(ticket):
                            reply = message_for(POOL, ticket, self._answer(envs, message))
                            self._writer.write_now([reply])
                    if messages or seat is not self._client.last_seat:
                        break

    def _is_in_order(self, ticket: bytes) -> bool:
        """A step whose `send` has raised may yet arrive, after the reset that made up for it."""
        pool, _, count = ticket.partition(b".")
        if pool == self._latest[0] and int(count) <= self._latest[1]:
            return False
        self._latest = pool, int(count)
        return True

    def _answer(self, envs: Mapping[int, Any], message: Item | TransportError) -> Frame:
        """The replies, or a text that says why there can be none."""
        if not isinstance(message, Item):
            return self._writer.encode(f"its server cannot read the request: {message}")
        requests, is_for_vector = unpack_requests(message.value)
        carry_out = _perform_for_vector if is_for_vector else _perform
        results, failures = {}, {}
        for request in requests:
            try:
                results[request.id] = carry_out(envs[request.id], request)
            except Exception as error:
                failures[request.id] = traceback_of(error)
        with contextlib.suppress(CodecError):
            return self._writer.encode(pack_replies(list(results.values()), failures))
        for request in requests:
            if (result := results.pop(request.id, None)) is not None:
                try:
                    results[request.id] = self._encodable(envs[request.id], request, result)
                except Exception as error:
                    failures[request.id] = f"its reply cannot travel: {error}"
        return self._writer.encode(pack_replies(list(results.values()), failures))

    def _encodable(self, env: Any, request: Request, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """An observation of a type that cannot travel goes as the arrays that its space names."""
        try:
            self._writer.encode(row)
        except CodecError:
            if request.kind == CALL or not hasattr(env, "observation_space"):
                raise
            row = _plain_observation(env.observation_space, row[0]), *row[1:]
            self._writer.encode(row)
        return row


def _perform(env: Any, request: Request) -> tuple[Any, ...]:
    if request.kind == STEP:
        observation, reward, terminated, truncated, info = env.step(request.argument)
        return observation, reward, terminated, truncated, info
    if request.kind == RESET:
        observation, info = env.reset(**request.argument)
        return observation, 0.0, False, False, info
    name, arguments, keywords = request.argument
    if name.startswith("_"):
        raise AttributeError(f"{name!r} is private")
    found = look_up(env, name)
    return (found(*arguments, **keywords) if callable(found) else found,)


def _perform_for_vector(env: Any, request: Request) -> tuple[Any, ...]:
    """The results are bound for a batch of arrays, so their own types need not travel."""
    if request.kind == STEP:
        observation, reward, terminated, truncated, info = env.step(request.argument)
    elif request.kind == RESET:
        observation, info = env.reset(**({} if request.argument is UNSEEDED else request.argument))
        reward, terminated, truncated = 0.0, False, False
    else:
        question, arguments, _ = request.argument
        return (answer(env, question, *arguments),)
    observation = _plain_observation(env.observation_space, observation)
    if type(reward) is not float:
        reward = float(_array(reward).astype(np.float64).item())
    return observation, reward, bool(terminated), bool(truncated), info


def _plain_observation(space: Any, observation: Any) -> Any:
    """The observation with a NumPy array for each array-like, in plain dicts and tuples.

    It is read the way that Gymnasium's `concatenate` reads it, so whatever that accepts will do.
    """
    spaces = sys.modules.get("gymnasium.spaces")
    if type(observation) in _PLAIN or spaces is None:
        return observation
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        array = _array(observation)
        if array.dtype.hasobject:
            kind = type(observation).__name__
            raise TypeError(f"the observation for {space} is a {kind}, and no array of numbers")
        return array[()] if isinstance(observation, np.generic) else array
    if isinstance(space, spaces.Dict):
        return {key: _plain_observation(part, observation[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_plain_observation(part, observation[at]) for at, part in enumerate(space))
    if isinstance(space, spaces.OneOf):
        choice, chosen = observation
        return choice, _plain_observation(space.spaces[choice], chosen)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _plain_observation(space.stacked_feature_space, observation)
        return tuple(_plain_observation(space.feature_space, each) for each in observation)
    return observation


def _array(value: Any) -> Any:
    return np.asarray(value.detach() if is_tensor(value) else value)
