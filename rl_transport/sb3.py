"""Remote environments as a Stable-Baselines3 `VecEnv`. Needs the `sb3` extra."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

import rl_transport as rt
from rl_transport._objects.envs.attributes import CALL, GET, HAS, IS_WRAPPED, SET, class_name
from rl_transport._objects.envs.columns import Column, is_row, split
from rl_transport._objects.envs.lockstep import Lockstep
from rl_transport._objects.envs.messages import Mode

__all__ = ["RemoteVecEnv"]


class RemoteVecEnv(VecEnv):
    """An `EnvPool` in lock-step, which behaves like `DummyVecEnv`.

    It waits for every environment to be served, and takes the spaces from them. `timeout` bounds
    that and each later wait. The other arguments are those of `EnvPool`. After `WorkerFailed`,
    `Timeout` or Ctrl-C, call `reset`.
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
        start_method: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._lockstep = lockstep = Lockstep(
            run,
            size,
            Mode.SB3,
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
            spaces = map(lockstep.common_space, ("observation_space", "action_space"))
            super().__init__(lockstep.pool.size, *spaces)
            self._keys, _, self._dtypes = obs_space_info(self.observation_space)
            (self.metadata,) = self.get_attr("metadata", 0)
            self._is_waiting = False

    def reset(self) -> Any:
        """Uses, once, what `seed` and `set_options` were given."""
        self._is_waiting = False
        if any(self._options):
            for number, options in enumerate(self._options):
                self._lockstep.reset([number], [self._seeds[number]], options or None)
        else:
            self._lockstep.reset(range(self.num_envs), self._seeds, None)
        results = self._lockstep.receive()
        self.reset_infos = split(results.infos, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        self._lockstep.is_in_step = True
        return self._batch(results.observations)

    def step_async(self, actions: Any) -> None:
        if self._is_waiting:
            raise ValueError("step_wait() must come between two calls of step_async()")
        is_array = type(actions) is np.ndarray and is_row(actions)
        self._lockstep.send(actions if is_array else list(actions))
        self._is_waiting = True

    def step_wait(self) -> tuple[Any, NDArray[np.float32], NDArray[np.bool_], list[dict[str, Any]]]:
        """An environment whose episode ends is reset. Its info has the `terminal_observation`."""
        if not self._is_waiting:
            raise ValueError("step_async() must come before step_wait()")
        self._is_waiting = False
        column, rewards, terminated, truncated, each, finals = self._lockstep.receive()
        infos = split(each, self.num_envs)
        for number, (_, info) in finals.items():
            self.reset_infos[number], infos[number] = infos[number], info
        for info, is_cut_short in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = is_cut_short
        for number, (observation, _) in finals.items():
            infos[number]["terminal_observation"] = observation
        observations = self._batch(column)
        self._lockstep.is_in_step = True
        return observations, rewards.astype(np.float32), terminated | truncated, infos

    def get_images(self) -> list[Any]:
        if self.render_mode != "rgb_array":
            message = f"images need the render mode 'rgb_array', not {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._lockstep.ask(HAS, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._lockstep.ask(GET, attr_name, ids=self._ids(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets it on the outermost wrapper, as the other `VecEnv` classes do."""
        self._lockstep.ask(SET, attr_name, [value], ids=self._ids(indices))

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        ids = self._ids(indices)
        return self._lockstep.ask(CALL, method_name, method_args, method_kwargs, ids=ids)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._lockstep.ask(IS_WRAPPED, class_name(wrapper_class), ids=self._ids(indices))

    def close(self) -> None:
        self._lockstep.pool.close()

    def __enter__(self) -> "RemoteVecEnv":
        return self

    def __exit__(self, *outcome: Any) -> None:
        """After an exception, outside servers wait for the next trainer."""
        self._lockstep.pool.__exit__(*outcome)

    def _ids(self, indices: VecEnvIndices) -> list[int]:
        """A negative index counts from the end."""
        size = self.num_envs
        return [i + size if -size <= i < 0 else i for i in self._get_indices(indices)]

    def _batch(self, column: Column) -> Any:
        """The key None stands for an observation that is one array."""
        arrays = OrderedDict()
        for key in self._keys:
            if key is None or type(column) is not list:
                part = column if key is None else column[key]
            else:
                part = [observation[key] for observation in column]
            arrays[key] = np.asarray(part, self._dtypes[key])
        return dict_to_obs(self.observation_space, arrays)
