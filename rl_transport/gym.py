"""Remote environments as a Gymnasium vector environment. Needs the `gym` extra."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import (
    batch_differing_spaces,
    batch_space,
    concatenate,
    create_empty_array,
    iterate,
)
from numpy.typing import NDArray

import rl_transport as rt
from rl_transport._objects.envs.attributes import CALL, GET
from rl_transport._objects.envs.columns import Column, is_row, split
from rl_transport._objects.envs.lockstep import Lockstep, RemoteEnv
from rl_transport._objects.envs.messages import Mode
from rl_transport._objects.envs.server import takes_id

__all__ = ["RemoteVectorEnv"]

_MODES = {
    AutoresetMode.NEXT_STEP: Mode.NEXT_STEP,
    AutoresetMode.SAME_STEP: Mode.SAME_STEP,
    AutoresetMode.DISABLED: Mode.NO_AUTORESET,
}
_OF_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """An `EnvPool` in lock-step, which behaves like `SyncVectorEnv`.

    It waits for every environment to be served, and takes the spaces from them. `timeout` bounds
    that and each later wait. `autoreset_mode` and `observation_mode` are those of `SyncVectorEnv`,
    and the other arguments those of `EnvPool`. After `WorkerFailed`, `Timeout` or Ctrl-C, call
    `reset`.
    """

    def __init__(
        self,
        run: rt.Run,
        size: int,
        *,
        name: str = "envs",
        make_env: Callable[..., Any] | None = None,
        processes: int | None = None,
        threads: int | None = None,
        via: str = "auto",
        compress: bool = False,
        timeout: float | None = None,
        start_method: str | None = None,
        autoreset_mode: str | AutoresetMode = "NextStep",
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
    ) -> None:
        self.autoreset_mode = _checked_autoreset_mode(autoreset_mode)
        self.observation_mode = _checked_observation_mode(observation_mode)
        self.copy = True
        self._lockstep = lockstep = Lockstep(
            run,
            size,
            _MODES[self.autoreset_mode],
            timeout,
            name=name,
            make_env=make_env,
            processes=processes,
            threads=threads,
            via=via,
            compress=compress,
            start_method=start_method,
        )
        with lockstep.closing_on_error():
            self._pool = lockstep.pool
            self.num_envs = self._pool.size
            self.observation_space, self.single_observation_space = self._observation_spaces()
            self.single_action_space = lockstep.common_space("action_space")
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self.envs: list[Any] = [RemoteEnv(lockstep, number) for number in range(self.num_envs)]
            self.metadata = {**self.envs[0].metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = self.envs[0].render_mode
            self.env_fns = [] if make_env is None else _one_for_each(make_env, self.num_envs)
            self._ended = np.zeros(self.num_envs, np.bool_)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Environment `i` gets `seed + i`. With `options["reset_mask"]`, only some are reset."""
        ids = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)  # wrappers look for the mask afterwards
            ids = self._masked(options.pop("reset_mask"))
        seeds: Any = seed
        if np.ndim(seeds):
            if len(seeds) != self.num_envs:
                raise ValueError(f"there are {len(seeds)} seeds for {self.num_envs} environments")
            seeds = [seeds[number] for number in ids]
        self._lockstep.reset(ids, seeds, options)
        results = self._lockstep.receive()
        observations = _batch(self.single_observation_space, results.observations, self.num_envs)
        each = split(results.infos, self.num_envs)
        infos: dict[str, Any] = {}
        for number in ids:
            infos = self._add_info(infos, each[number] or {}, number)
        self._ended[ids] = False
        self._lockstep.is_in_step = True
        return observations, infos

    def step(
        self, actions: Any
    ) -> tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], dict[str, Any]]:
        """Steps every environment. `autoreset_mode` says what follows the end of an episode."""
        lockstep, is_manual = self._lockstep, self.autoreset_mode is AutoresetMode.DISABLED
        if is_manual and (ended := self._ended.nonzero()[0].tolist()):
            raise ValueError(
                f"the episodes of environments {ended} have ended, and autoreset is disabled; "
                'reset them with options={"reset_mask": ...}'
            )
        is_array = type(actions) is np.ndarray and is_row(actions)
        if not (is_array and type(self.action_space) in _OF_ARRAYS):
            actions = list(iterate(self.action_space, actions))
        column, rewards, terminated, truncated, each, finals = lockstep.step(actions)
        observations = _batch(self.single_observation_space, column, self.num_envs)
        infos = self._batch_infos(each) if each else {}
        for number in sorted(finals) if finals else ():
            final = dict(zip(("final_obs", "final_info"), finals[number], strict=True))
            infos = self._add_info(infos, final, number)
        if is_manual:
            self._ended = terminated | truncated
        lockstep.is_in_step = True
        return observations, rewards, terminated, truncated, infos

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Each environment's attribute of that name or, for a method, its result."""
        ours = {key: keywords.pop(key) for key in ("ids", "timeout") if key in keywords}
        return tuple(self._lockstep.ask(CALL, name, arguments, keywords, **ours))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has one value for each environment. Anything else is set in all."""
        if not isinstance(values, list | tuple):
            self.call("set_wrapper_attr", name, values)
            return
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for {self.num_envs} environments")
        for number, value in enumerate(values):
            self.call("set_wrapper_attr", name, value, ids=[number])

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the environments' generators."""
        return self.call("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.call("np_random_seed")

    def stats(self) -> dict[str, Any]:
        return self._pool.stats()

    def close_extras(self, timeout: float | None = None, **ignored: Any) -> None:
        # Some versions of Gymnasium close a collected environment, even if its __init__ raised.
        if hasattr(self, "_pool"):
            self._pool.close(timeout)

    def __enter__(self) -> "RemoteVectorEnv":
        return self

    def __exit__(self, *outcome: Any) -> None:
        """After an exception, outside servers wait for the next trainer."""
        self._pool.__exit__(*outcome)
        self.closed = True

    def _observation_spaces(self) -> tuple[Space[Any], Space[Any]]:
        """The space of a batch, and that of one environment."""
        mode = self.observation_mode
        if mode == "same":
            single = self._lockstep.common_space("observation_space")
            return batch_space(single, self.num_envs), single
        each = self._lockstep.ask(GET, "observation_space")
        single = mode[1] if isinstance(mode, tuple) else each[0]
        for number, space in enumerate(each):
            if not is_space_dtype_shape_equiv(space, single):
                raise ValueError(
                    f"the observation_space of environment {number} is {space}, which has another "
                    f"shape or dtype than {single}"
                )
        return mode if isinstance(mode, tuple) else (batch_differing_spaces(each), single)

    def _masked(self, mask: Any) -> list[int]:
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
            raise TypeError("reset_mask must be a NumPy array of bools")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have {self.num_envs} entries, and one that is true")
        if not mask.all():
            self._lockstep.require_in_step()
        return [int(number) for number in mask.nonzero()[0]]

    def _batch_infos(self, column: Column) -> dict[str, Any]:
        """What `_add_info` makes of them. A key with like values in all is done at once."""
        infos: dict[str, Any] = {}
        if type(column) is not dict or any(key[:1] == "_" or key == "final_obs" for key in column):
            for number, info in enumerate(split(column, self.num_envs)):
                if info:
                    infos = self._add_info(infos, info, number)
            return infos
        for key, values in column.items():
            kinds = set(map(type, values)) if type(values) is list else None
            if type(values) is dict:
                infos[key] = self._batch_infos(values)
            elif kinds in ({int}, {float}, {bool}):
                infos[key] = np.array(values, type(values[0]))
            elif type(values) is np.ndarray and (values.ndim > 1 or values.dtype != np.bool_):
                infos[key] = values
            else:
                for number, value in enumerate(split(values, self.num_envs)):
                    infos = self._add_info(infos, {key: value}, number)
            infos[f"_{key}"] = np.ones(self.num_envs, np.bool_)
        return infos


def _batch(space: Space[Any], column: Column, size: int) -> Any:
    """The servers have fitted each array to its space, so a column of arrays is the batch."""
    kind = type(space)
    if kind in _OF_ARRAYS and type(column) is np.ndarray:
        return column
    if isinstance(space, spaces.Dict) and kind is spaces.Dict and type(column) is dict:
        return {key: _batch(part, column[key], size) for key, part in space.items()}
    if isinstance(space, spaces.Tuple) and kind is spaces.Tuple and type(column) is tuple:
        return tuple(_batch(part, each, size) for part, each in zip(space, column, strict=True))
    batch: Any = create_empty_array(space, size, np.empty)
    return concatenate(space, split(column, size), batch)


def _one_for_each(make_env: Callable[..., Any], size: int) -> list[Callable[[], Any]]:
    if takes_id(make_env):
        return [functools.partial(make_env, number) for number in range(size)]
    return [make_env] * size


def _checked_autoreset_mode(mode: Any) -> AutoresetMode:
    names = [member.value for member in AutoresetMode]
    if not isinstance(mode, AutoresetMode) and mode not in names:
        raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {names}, not {mode!r}")
    return AutoresetMode(mode)


def _checked_observation_mode(mode: Any) -> str | tuple[Space[Any], Space[Any]]:
    is_pair = isinstance(mode, tuple) and [isinstance(each, Space) for each in mode] == [True] * 2
    if not is_pair and mode not in ("same", "different"):
        raise ValueError(
            'observation_mode must be "same", "different", or a tuple of the batch\'s space and '
            f"one environment's, not {mode!r}"
        )
    return mode  # type: ignore[no-any-return]
