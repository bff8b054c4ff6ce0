"""How a server carries out one order on its environments, and makes the reply."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._objects.envs import attributes, observations
from rl_transport._objects.envs.columns import join, split
from rl_transport._objects.envs.messages import COLUMNS, EMPTY, Ids, Mode
from rl_transport._objects.envs.shared_arrays import SharedArrays
from rl_transport._run.client import ObjectClient
from rl_transport._run.membership import traceback_of
from rl_transport._server import names
from rl_transport._values.codec import Frame, encode

_NO_RESETS: Mapping[int, Any] = {}


class Stepper:
    """A server's environments, as one pool uses them."""

    def __init__(self, client: ObjectClient, envs: Mapping[int, Any], mode: Mode) -> None:
        self._envs = envs
        self._member = client.seat().member
        self._allow_pickle = client.membership.allow_pickle
        self._is_for_vector = mode != Mode.POOL
        self._resets_next = mode == Mode.NEXT_STEP
        self._resets_itself = mode in (Mode.NEXT_STEP, Mode.SAME_STEP, Mode.SB3)
        self._fit = observations.as_sb3_does if mode == Mode.SB3 else observations.as_gymnasium_does
        self._never_reset = set(envs)
        self._ended: dict[int, dict[str, Any]] = {}
        """Those that take their next action for a reset, each with the keywords for that."""
        self._arrays: SharedArrays | None = None
        self._has_tried_to_share = False
        # What has come of the order that is being carried out.
        self._ids: Ids = []
        self._rows: list[Any] = []
        self._failures: dict[int, str] = {}
        self._finals: dict[int, tuple[Any, Any]] = {}

    def close(self) -> None:
        if self._arrays is not None:
            names.remove_files(self._member.epoch, [self._arrays.description["file"]])

    def carry_out(self, ids: Ids, order: Any, is_near: bool, known_arrays: int) -> Frame:
        """`is_near` says that the pool reaches this host's shared memory."""
        self._rows, self._failures, self._finals = [], {}, {}
        ids, resets = order.get("ids", ids), order.get("resets", _NO_RESETS)
        if "questions" in order:
            return self._answer(ids, order["questions"])
        actions = order["actions"]
        if resets or type(actions) is not np.ndarray:
            each = iter(split(actions, len(ids) - len(resets)))
            actions = [None if number in resets else next(each) for number in ids]
            self._never_reset.difference_update(resets)
        self._step(ids, actions, resets)
        try:
            return self._reply(is_near, known_arrays)
        except (CodecError, OverflowError):
            self._revise(self._made_to_travel, "its reply cannot travel: {}".format)
            return self._reply(False, known_arrays)

    def _step(self, ids: Ids, actions: Iterable[Any], resets: Mapping[int, Any]) -> None:
        envs, ended = self._envs, self._ended
        keep, resets_itself = self._rows.append, self._resets_itself
        if self._never_reset and not self._never_reset.isdisjoint(ids):
            self._ids = []
            self._failures = dict.fromkeys(ids, "another pool has used it since its last reset")
            return
        if ended:
            resets = {**{number: ended.pop(number) for number in ended.keys() & ids}, **resets}
        for number, action in zip(ids, actions, strict=False):
            try:
                if number in resets:
                    observation, info = envs[number].reset(**resets[number])
                    keep((observation, 0.0, False, False, info))
                    continue
                observation, reward, terminated, truncated, info = envs[number].step(action)
                if resets_itself and (terminated or truncated):
                    observation, info = self._end_episode(number, observation, info)
                keep((observation, reward, terminated, truncated, info))
            except Exception as error:
                self._failures[number] = traceback_of(error)
        self._ids = [n for n in ids if n not in self._failures] if self._failures else ids

    def _end_episode(self, number: int, observation: Any, info: Any) -> tuple[Any, Any]:
        if self._resets_next:
            self._ended[number] = {}
            return observation, info
        # The reset may reuse the arrays and the dict.
        env = self._envs[number]
        final = copy.deepcopy((observations.plain(env.observation_space, observation), info))
        observation, info = env.reset()
        self._finals[number] = final
        return observation, info

    def _reply(self, is_near: bool, known_arrays: int) -> Frame:
        columns, misfits = self._share(is_near)
        if misfits and (self._is_for_vector or not self._has_tried_to_share):
            if self._is_for_vector:
                self._revise(self._fitted, traceback_of)
            if is_near and self._rows and not self._has_tried_to_share:
                self._has_tried_to_share = True
                first = self._rows[0][0]
                self._arrays = SharedArrays.create(self._member, sorted(self._envs), first)
            columns, misfits = self._share(is_near)
        reply = {COLUMNS[place]: join(columns[place]) for place in misfits} if misfits else {}
        if type(infos := join(columns[4])) is not dict or infos:
            reply["info"] = infos
        if self._arrays is not None and len(misfits) < 4 and self._arrays.number != known_arrays:
            reply["arrays"] = self._arrays.description
        if self._finals:
            reply["finals"] = self._finals
        if self._failures:
            reply["failures"] = self._failures
        return self._encode(reply) if reply else EMPTY

    def _share(self, is_near: bool) -> tuple[list[tuple[Any, ...]], list[int]]:
        """The results as five sequences, and which of the first four are not in shared memory."""
        columns = list(zip(*self._rows, strict=True))
        if columns and is_near and self._arrays is not None:
            return columns, self._arrays.write(self._ids, columns, self._is_for_vector)
        return columns or [()] * 5, [0, 1, 2, 3]

    def _encode(self, value: Any) -> Frame:
        """The reply is kept in case it is lost, and environments may reuse their arrays."""
        frame = encode(value, self._allow_pickle)
        frame.detach()
        return frame

    def _revise(self, change: Callable[[int, Any], Any], note: Callable[[Exception], str]) -> None:
        """Change each environment's result. One for which that raises has failed."""
        revised = {}
        for number, row in zip(self._ids, self._rows, strict=True):
            try:
                revised[number] = change(number, row)
            except Exception as error:
                self._failures[number] = note(error)
                self._finals.pop(number, None)
        if len(revised) < len(self._ids):
            self._ids = list(revised)
        self._rows = list(revised.values())

    def _fitted(self, number: int, row: Any) -> tuple[Any, ...]:
        """The results are bound for a batch of arrays, so their own types need not travel."""
        observation, reward, terminated, truncated, info = row
        fitted = observations.plain(self._envs[number].observation_space, observation, self._fit)
        return fitted, observations.plain_reward(reward), bool(terminated), bool(truncated), info

    def _made_to_travel(self, number: int, row: Any) -> Any:
        """An observation of a type that cannot travel goes as the arrays that its space names."""
        if self._is_for_vector:
            row = self._fitted(number, row)
        try:
            encode(row, self._allow_pickle)
        except CodecError:
            if not hasattr(env := self._envs[number], "observation_space"):
                raise
            row = observations.plain(env.observation_space, row[0]), *row[1:]
            encode(row, self._allow_pickle)
        encode(self._finals.get(number), self._allow_pickle)
        return row

    def _answer(self, ids: Ids, questions: list[Any]) -> Frame:
        def ask(number: int, question: Any) -> Any:
            name, arguments, keywords = question
            if self._is_for_vector:
                return attributes.answer(self._envs[number], name, *arguments)
            if name.startswith("_"):
                raise AttributeError(f"{name!r} is private")
            found = attributes.look_up(self._envs[number], name)
            return found(*arguments, **keywords) if callable(found) else found

        def checked(number: int, answer: Any) -> Any:
            encode(answer, self._allow_pickle)
            return answer

        self._ids, self._rows = ids, questions
        self._revise(ask, traceback_of)
        with contextlib.suppress(CodecError):
            return self._encode({"answers": self._rows, "failures": self._failures})
        self._revise(checked, "its reply cannot travel: {}".format)
        return self._encode({"answers": self._rows, "failures": self._failures})
