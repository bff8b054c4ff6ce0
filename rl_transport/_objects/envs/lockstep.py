"""A pool that steps all its environments together. The vector environments are built on it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rl_transport._base.arguments import integers, text
from rl_transport._base.errors import WorkerFailed
from rl_transport._objects.envs import attributes
from rl_transport._objects.envs.pool import EnvPool
from rl_transport._objects.envs.spaces import portable
from rl_transport._objects.envs.tracker import Step
from rl_transport._run.run import Run


class MissingAttribute(WorkerFailed, AttributeError):
    """Callers of a local vector environment catch AttributeError, and `hasattr` does too."""


class _VectorPool(EnvPool):
    """A pool whose servers send results that are ready for a batch of arrays."""

    _is_for_vector = True


class Lockstep:
    """The part that Gymnasium's and Stable-Baselines3's vector environments have in common."""

    def __init__(self, run: Run, size: int, timeout: float | None, **options: Any) -> None:
        self.pool: EnvPool = _VectorPool(run, size, **options)
        self.timeout = timeout
        self.is_in_step = False
        """Its owner sets this once it has taken in the replies. Every request clears it."""

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.pool.__exit__(type(error), error, error.__traceback__)
            raise

    def require_in_step(self) -> None:
        if not self.is_in_step:
            raise ValueError("reset() all environments first: they are new, or a call has failed")

    def reset(self, ids: Iterable[int], seeds: Any, options: Mapping[str, Any] | None) -> None:
        self.is_in_step = False
        self.pool.reset(ids, seeds=seeds, options=options, timeout=self.timeout)

    def send(self, actions: Iterable[Any], reset: Sequence[int] = ()) -> None:
        """There is an action for every environment. Those in `reset` ignore theirs."""
        self.require_in_step()
        each = dict(enumerate(actions))
        if len(each) != self.pool.size:
            raise ValueError(f"there are {len(each)} actions for {self.pool.size} environments")
        for number in reset:
            del each[number]
        self.is_in_step = False
        self.pool.send(each, reset=reset, timeout=self.timeout)

    def receive(self) -> list[Step]:
        """All replies that are due, in the order of their ids."""
        steps = self.pool.receive(at_least=None, timeout=self.timeout)
        steps.sort(key=lambda step: step.id)
        return steps

    def restart_ended(self, steps: Iterable[Step]) -> dict[int, Step]:
        """Reset the environments whose episodes these steps have ended, and return the replies."""
        ended = [step.id for step in steps if step.terminated or step.truncated]
        if not ended:
            return {}
        self.pool.send({}, reset=ended, timeout=self.timeout)
        return {step.id: step for step in self.receive()}

    def ask(
        self,
        question: str,
        name: str,
        arguments: Iterable[Any] = (),
        keywords: Mapping[str, Any] | None = None,
        *,
        ids: Iterable[int] | None = None,
        path: tuple[str, ...] = (),
        **waiting: float | None,
    ) -> list[Any]:
        """Each environment's answer to one of the questions in `attributes`."""
        numbers = list(range(self.pool.size)) if ids is None else integers("ids", ids)
        named = {key: portable(value) for key, value in (keywords or {}).items()}
        asked = path, text("name", name), list(map(portable, arguments)), named
        timeout = waiting.get("timeout", self.timeout)
        answers = self.pool.call(question, *asked, ids=numbers, timeout=timeout)
        results, missing = [], {}
        for number, (kind, value) in zip(numbers, answers, strict=True):
            if kind == attributes.MISSING:
                missing[number] = value
            elif kind == attributes.LAYER:
                value = RemoteEnv(self, number, (*path, name))
            elif kind == attributes.METHOD:
                value = functools.partial(self._call_one, number, path, name)
            results.append(value)
        if missing:
            error = MissingAttribute(f"environment {min(missing)}: {missing[min(missing)]}")
            error.ids, error.lost = sorted(missing), []
            raise error
        return results

    def _call_one(
        self, number: int, path: tuple[str, ...], name: str, /, *arguments: Any, **keywords: Any
    ) -> Any:
        return self.ask(attributes.CALL, name, arguments, keywords, ids=[number], path=path)[0]

    def common_space(self, name: str) -> Any:
        first, *others = self.ask(attributes.GET, name)
        for number, space in enumerate(others, 1):
            if space != first:
                raise ValueError(f"the {name} of environment {number} is {space}, not {first}")
        return first


class RemoteEnv:
    """Stands for one environment. Reading or setting an attribute, or calling it, goes there."""

    def __init__(self, lockstep: Lockstep, number: int, path: tuple[str, ...] = ()) -> None:
        ask = functools.partial(lockstep.ask, ids=[number], path=path)
        vars(self).update(_remote_ask=ask, _remote_title=".".join([f"envs[{number}]", *path]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python itself asks for these, as in `copy`
            raise AttributeError(name)
        return self._remote_ask(attributes.GET, name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_ask(attributes.SET, name, [value])

    def __repr__(self) -> str:
        return f"<remote {self._remote_title}>"
