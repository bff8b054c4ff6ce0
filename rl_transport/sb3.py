"""For Stable-Baselines3: remote environments, and a shared replay buffer. Needs the `sb3` extra."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

import rl_transport as rt
from rl_transport._base.arguments import integer, real
from rl_transport._objects.envs.attributes import CALL, GET, HAS, IS_WRAPPED, SET, class_name
from rl_transport._objects.envs.columns import Column, is_row, split
from rl_transport._objects.envs.lockstep import Lockstep
from rl_transport._objects.envs.messages import Mode

__all__ = ["RemoteVecEnv", "SharedReplayBuffer"]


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


class SharedReplayBuffer(ReplayBuffer):
    """A `replay_buffer_class` whose steps are in a `TrajectoryBuffer`, shared by several models.

    `url` and `run` are those of `connect`, and `name` is the buffer's. With `n_steps` above 1, give
    the model's `gamma` too. It connects at its first use, so a saved model loads without a server.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        *,
        url: str | None = None,
        run: str | None = None,
        name: str = "replay",
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        # ReplayBuffer's own constructor would allocate arrays for all the steps.
        BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, True
        self._n_steps = integer("n_steps", n_steps, 1)
        if n_steps > 1 and gamma is None:
            raise ValueError("with n_steps above 1, replay_buffer_kwargs needs the model's gamma")
        self._gamma = 1.0 if gamma is None or n_steps == 1 else real("gamma", gamma, high=1)
        if n_steps > 1 and self._gamma**n_steps < np.finfo(np.float32).tiny:
            raise ValueError(f"gamma={gamma} leaves no discount after {n_steps} steps")
        self._address = url, run, name
        self._forget_connection()

    def _forget_connection(self) -> None:
        self._run: rt.Run | None = None
        self._buffer: rt.TrajectoryBuffer | None = None
        self._writer: Any = None
        self._held: dict[str, Any] | None = None
        """The newest step. Only the next one shows whether `learn` has reset the environments."""
        self._written = 0

    def _opened(self) -> rt.TrajectoryBuffer:
        if self._buffer is None:
            url, run, name = self._address
            self._run = self._run or rt.connect(url, run)
            self._buffer = rt.TrajectoryBuffer(self._run, name, max_steps=self.buffer_size)
        return self._buffer

    def _observations(self, obs: Any) -> dict[str, Any]:
        """Copies, in the shapes and dtypes of SB3's own buffers."""
        space, shape = self.observation_space, self.obs_shape
        if not isinstance(shape, dict):
            obs, space, shape = {"": obs}, {"": space}, {"": shape}
        return {k: np.array(obs[k], space[k].dtype).reshape(-1, *shape[k]) for k in shape}

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        obs, done = self._observations(obs), np.array(done, bool)
        self._opened()
        was_reset: Any = False
        if self._held is not None:
            expected = self._held["last"]["obs"]
            differences = (_bytes_of(obs[key]) != _bytes_of(expected[key]) for key in obs)
            was_reset = np.any([each.any(1) for each in differences], 0)
        action = np.array(action, self._maybe_cast_dtype(self.action_space.dtype))
        timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        steps = {"obs": obs, "action": action.reshape(self.n_envs, self.action_dim)}
        newest = {
            "steps": {**steps, "reward": np.array(reward, np.float32)},
            "terminated": done & ~timeouts,
            "truncated": done,
            "last": {"obs": self._observations(next_obs)},
        }
        self._write_held(was_reset, newest)

    def _write_held(self, is_cut_off: Any, newest: dict[str, Any] | None = None) -> None:
        held, self._held = self._held, newest
        if held is not None:
            # After an error a new writer takes over, so that no episode runs across a missing step.
            writer, self._writer = self._writer, None
            writer = writer or self._opened().vector_writer(self.n_envs, autoreset="same_step")
            writer.append(**{**held, "truncated": held["truncated"] | is_cut_off})
            self._writer, self._written = writer, self._written + 1

    def sample(self, batch_size: int, env: Any = None) -> Any:
        buffer = self._opened()
        if self._written <= self._n_steps:  # it would wait for successors that only it can add
            self._write_held(True)
        data = buffer.transitions(batch_size, n_step=self._n_steps, gamma=self._gamma).data
        is_dict = isinstance(self.obs_shape, dict)

        def tensors(obs: dict[str, Any]) -> Any:
            if is_dict:
                return {
                    k: self.to_torch(v, False) for k, v in self._normalize_obs(obs, env).items()
                }
            return self.to_torch(self._normalize_obs(obs[""], env), False)

        discounts = data["discount"][:, None]
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=tensors(data["obs"]),
            actions=self.to_torch(data["action"], False),
            next_observations=tensors(data["next_obs"]),
            dones=self.to_torch((discounts == 0).astype(np.float32), False),
            rewards=self.to_torch(self._normalize_reward(data["reward"][:, None], env), False),
            discounts=self.to_torch(discounts, False) if self._n_steps > 1 else None,
        )

    def size(self) -> int:
        """The steps of all actors. Like SB3's buffers, it counts one for every `n_envs`."""
        return int(self._opened().stats()["items"] // self.n_envs)

    def reset(self) -> None:
        """Drop the steps of all actors."""
        self._write_held(True)
        self._opened().clear()
        self._written = 0

    def close(self) -> None:
        """Wait until the server has every step, and disconnect until the next use."""
        if self._run is not None:
            try:
                with self._run:
                    self._write_held(True)
            finally:
                self._forget_connection()

    def __getstate__(self) -> dict[str, Any]:
        """It pickles as its address. `rt.archive` saves the steps."""
        unconnected = {"_run": None, "_buffer": None, "_writer": None, "_held": None, "_written": 0}
        return {**self.__dict__, **unconnected}


def _bytes_of(rows: Any) -> Any:
    """As bytes, NaN equals itself."""
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
