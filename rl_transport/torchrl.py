"""Weights for TorchRL's collectors. Needs the `torchrl` extra."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.weight_update import WeightSyncScheme

import rl_transport as rt
from rl_transport._base.errors import Closed

__all__ = ["WeightsScheme"]


class _Loader:
    """A target for `into=` that has TorchRL apply the weights.

    A read then counts only once they are applied, and that is what the sender waits for.
    """

    def __init__(self, apply: Callable[[Any], Any]) -> None:
        self._apply = apply
        self.last: Any = None

    def state_dict(self) -> None:
        """There is no backup. Weights that cannot be applied end the receiver."""

    def load_state_dict(self, weights: Any) -> None:
        if weights is not None:
            self.last = self._apply(weights)


class _Transport:
    """One end's connection and handle, as TorchRL's `TransportBackend`."""

    def __init__(self, url: str | None, run: str | None, name: str, readers: int) -> None:
        self.run = rt.connect(url, run)
        self.handle = rt.Weights(self.run, name)
        self._readers = readers

    def send_weights(self, weights: Any) -> None:
        self.handle.publish(weights)

    def wait_ack(self) -> None:
        self.handle.wait_loaded(self._readers)

    def receive_weights(self, timeout: float | None = None, *, weights: Any, **unused: Any) -> Any:
        return self.handle.poll(into=weights, timeout=timeout)


def _refuse_to_act(cause: Exception, *unused: Any) -> None:
    """The collector would otherwise go on for ever with its last weights."""
    raise RuntimeError(f"this model no longer gets the trainer's weights: {cause}") from cause


class WeightsScheme(WeightSyncScheme):
    """Sends a model's weights to collectors through `Weights(connect(url, run), name)`.

    `update_policy_weights_` returns once all the collector's workers have applied them. A receiver
    waits for the first version, and then applies each newer one between two calls of its policy.
    """

    shared_transport: Any

    def __init__(
        self, url: str | None = None, run: str | None = None, name: str = "policy"
    ) -> None:
        super().__init__()
        if isinstance(run, rt.Run) or isinstance(url, rt.Run):
            raise TypeError("WeightsScheme connects by itself; give it a URL and the run's name")
        self._address = url, run, name

    def create_transport(self, *, readers: int = 0, **unused: Any) -> _Transport:
        return _Transport(*self._address, readers)

    def _init_on_sender_impl(
        self,
        *,
        model_id: str = "policy",
        context: Any = None,
        model: Any = None,
        weights: Any = None,
        num_workers: int = 0,
        **unused: Any,
    ) -> None:
        self.model_id, self.context, self.model = model_id, context, model
        readers = getattr(context, "num_workers", num_workers)
        self.shared_transport = self.create_transport(readers=readers)
        factory, *_ = getattr(context, "policy_factory", None) or [None]
        if weights is None and self._own_model() is None and factory is not None:
            weights = factory()
        # This comes before the workers start, or they could begin with an earlier job's weights.
        self._publish(weights)

    def _own_model(self) -> Any:
        """None if the sender has none, like a collector whose workers make their own policies."""
        if hasattr(self.context, "get_model"):
            with contextlib.suppress(ValueError):
                return self.context.get_model(self.model_id)
        elif self.context is not None or self._model_ref is not None:
            return self.model
        return None

    def _publish(self, weights: Any) -> None:
        if weights is None and (weights := self._own_model()) is None:
            raise ValueError("the sender has no model of its own, so pass the weights to send")
        prepared = self.prepare_weights(weights, self.model_id, self.strategy, self.context)
        self.shared_transport.send_weights(prepared)

    def _setup_connection_and_weights_on_sender_impl(self, *, weights: Any = None) -> None:
        if weights is not None:
            self._publish(weights)

    def send(self, weights: Any = None, worker_ids: int | list[int] | None = None) -> None:
        """Publish the weights, by default the model's, and wait for the collector's workers."""
        if worker_ids is not None:
            raise ValueError("WeightsScheme sends to all workers at once; leave out worker_ids")
        if not self.initialized_on_sender:
            raise RuntimeError("call init_on_sender before sending weights")
        self._publish(weights)
        self.shared_transport.wait_ack()

    def _init_on_receiver_impl(
        self,
        model_id: str,
        context: Any = None,
        *,
        model: Any = None,
        worker_idx: int | None = None,
        **unused: Any,
    ) -> None:
        self.model_id, self.context, self.model = model_id, context, model
        self.worker_idx = worker_idx
        self.shared_transport = self.create_transport()

    def _setup_connection_and_weights_on_receiver_impl(
        self, *, worker_idx: int | None = None
    ) -> None:
        self.shared_transport.handle.latest(into=_Loader(self._apply_first))
        threading.Thread(target=self._follow, args=(self.shared_transport,), daemon=True).start()

    def _follow(self, transport: _Transport) -> None:
        # An error leaves the run through this block, which is how a waiting sender learns of it.
        with transport.run:
            try:
                while True:  # `follow` ends with each launch, but the collector may serve the next.
                    for _ in transport.handle.follow(into=_Loader(self._apply)):
                        pass
            except Closed:
                return
            except Exception as error:
                if (model := self.model) is None:  # It has been collected, with its collector.
                    return
                if isinstance(model, torch.nn.Module):
                    model.register_forward_pre_hook(functools.partial(_refuse_to_act, error))
                raise

    def receive(self, timeout: float | None = None) -> Any:
        """Apply the newest weights now, and return them. None if they have been applied already."""
        if not self.synchronized_on_receiver:
            raise RuntimeError("call init_on_receiver and connect before receiving weights")
        self.shared_transport.receive_weights(timeout, weights=(loader := _Loader(self._apply)))
        return loader.last

    def _apply_first(self, weights: Any) -> None:
        self._check_names(weights)
        # A collector hands its workers a policy on the meta device, which has no memory to fill.
        has_memory = not any(each.is_meta for each in self.weights.values(True, True))
        self.strategy.apply_weights(self.model, weights, inplace=has_memory)

    def _apply(self, weights: Any) -> Any:
        with getattr(self.context, "_weight_update_lock", contextlib.nullcontext()):
            self._check_names(weights)
            self.strategy.apply_weights(self.model, weights)
            # The collector counts the policy's versions, and passes them on to its own workers.
            if hasattr(self.context, "update_policy_weights_"):
                self.context.update_policy_weights_(self.weights, model_id=self.model_id)
        return weights

    def _check_names(self, weights: Any) -> None:
        """TorchRL would skip the names that only one side has, and go on with old weights."""
        ours, theirs = (TensorDict(each).flatten_keys(".") for each in (self.weights, weights))
        parameters = {name for name, each in ours.items() if isinstance(each, torch.nn.Parameter)}
        missing, surplus = parameters - set(theirs.keys()), set(theirs.keys()) - set(ours.keys())
        if missing or surplus:
            raise ValueError(
                f"only the model has {sorted(missing)[:5]}, and only the weights have "
                f"{sorted(surplus)[:5]}"
            )

    def shutdown(self) -> None:
        """Leave the run."""
        transport, self.shared_transport = self.shared_transport, None
        if transport is not None:
            transport.run.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared_transport": None}
