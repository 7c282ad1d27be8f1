"""Turns gradients into a step of the optimizer."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from .._checks import check_count, check_positive
from .._mxnet import trainers
from .._mxnet import unmodified as _fast
from .._run.state import run_of
from .._step import gradients
from .._step.fast.optimizer import step
from .._step.shards import arrays_in, samples_averaged, step_size
from ..batch_processor import first_input
from ..events import BatchEnd

if TYPE_CHECKING:
    from ..estimator import Estimator


def batch_step_size(estimator: Any, batch: Any, loss: Any) -> int:
    losses = loss if isinstance(loss, (list, tuple)) else [loss]
    axis = getattr(estimator, "batch_axis", 0)
    return step_size(list(losses), first_input(estimator, batch) if axis else None, axis)


class GradientUpdateHandler(BatchEnd):
    """Update the weights after each batch.

    Args:
        priority: Lower than that of any handler that is to see the new weights.
        accumulate: Update once in so many batches, as though they were one. The batches left
            over at the end of an epoch make a last, smaller step.
        clip_value: Limit each element of the mean gradient to this size.
        clip_norm: Limit each parameter's mean gradient to this L2 norm.
        clip_global_norm: Limit the L2 norm of all the mean gradients together.
        skip_nonfinite: Skip a step whose gradient holds NaN or infinity. This waits each step.
        ignore_stale_grad: Leave alone the parameters that a batch did not use.

    Attributes:
        skipped_steps: How many steps `skip_nonfinite` has skipped in this run.
    """

    # On the class, because subclasses need not call __init__.
    __accumulate = 1
    __clipping = gradients.Clipping()
    __skip_nonfinite = False
    __ignore_stale_grad = False
    __sums: gradients.GradientSums | None = None
    _needs_every_step = True
    skipped_steps = 0

    def __init__(
        self,
        priority: float = -2000,
        *,
        accumulate: int = 1,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        ignore_stale_grad: bool = False,
    ) -> None:
        self.priority = priority
        self.__accumulate = check_count("accumulate", accumulate)
        self.__clipping = gradients.Clipping(clip_value, clip_norm, clip_global_norm)
        for name, limit in self.__clipping.given().items():
            check_positive(name, limit)
        self.__skip_nonfinite = skip_nonfinite
        self.__ignore_stale_grad = ignore_stale_grad

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        crew, loss = run_of(estimator).crew, kwargs["loss"]
        idle = loss is None and crew.size > 1
        own = 0 if idle else batch_step_size(estimator, kwargs.get("batch"), loss)
        size = crew.step_size(estimator.trainer, own, mark_fresh=not self.__ignore_stale_grad)
        if self.__accumulate == 1:
            self.__step(estimator, size)
            return
        self.__sums = self.__sums or gradients.GradientSums(estimator)
        samples = None
        if crew.size == 1:  # a team has weighed its gradients already
            data, axis = first_input(estimator, kwargs.get("batch")), estimator.batch_axis
            samples = samples_averaged(list(arrays_in(loss)), data, axis)
        self.__sums.add(size, samples)
        if self.__sums.batches >= self.__accumulate:
            self.flush(estimator)

    def flush(self, estimator: Estimator) -> None:
        """Step now with the batches accumulated so far, if any. `fit` does so after each epoch."""
        if self.__sums is not None and self.__sums.batches:
            self.__step(estimator, self.__sums.hand_over())

    def state_dict(self) -> dict[str, Any]:
        sums = self.__sums and self.__sums.state_dict()
        return {"skipped_steps": self.skipped_steps, "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped_steps = state["skipped_steps"]
        if state["sums"] and self.__sums:
            self.__sums.load_state_dict(state["sums"])

    def _join_run(self, estimator: Estimator) -> None:
        self._check_trainer_allows(estimator.trainer)
        self.skipped_steps = 0
        if self.__accumulate > 1:
            self.__sums = gradients.GradientSums(estimator)
            run = run_of(estimator)
            run.at_every("batches_done", lambda: self.flush(estimator))
            run.cleanup.callback(self.__drop_sums)

    @property
    def _steps_with_crew(self) -> bool:
        return type(self).batch_end is GradientUpdateHandler.batch_end

    def __drop_sums(self) -> None:
        self.__sums = None

    def __options(self, trainer: Any) -> list[str]:
        """The settings that must see the reduced gradients before any weight changes."""
        flags = {
            "skip_nonfinite": self.__skip_nonfinite,
            "ignore_stale_grad": self.__ignore_stale_grad,
            "AMP loss scaling": hasattr(trainer, "_amp_loss_scaler"),
        }
        return [*self.__clipping.given(), *(name for name, flag in flags.items() if flag)]

    def _check_trainer_allows(self, trainer: Any) -> None:
        if options := self.__options(trainer):
            trainers.update_on_devices(trainer, " and ".join(options))

    def __step(self, estimator: Estimator, size: float) -> None:
        trainer = estimator.trainer
        if self.__ignore_stale_grad:
            gradients.even_out_stale(trainer, run_of(estimator).crew)
        if self.__skip_nonfinite or self.__clipping.given():
            self.__guarded_step(trainer, size)
        elif self.__ignore_stale_grad:
            trainer.step(size, ignore_stale_grad=True)
        elif not (_fast.enabled(estimator) and step(trainer, size)):
            trainer.step(size)
        for parameter in trainer._params:
            if parameter._grad_req == "add":
                parameter.zero_grad()

    def __guarded_step(self, trainer: Any, size: float) -> None:
        trainer.allreduce_grads()
        parameters = gradients.fresh(trainer)
        scaled = hasattr(trainer, "_amp_loss_scaler")
        finite = not (self.__skip_nonfinite or scaled) or gradients.all_finite(parameters)
        if finite:
            self.__clipping.apply(parameters, trainer._scale / size)
        elif self.__skip_nonfinite:
            if not (self.skipped_steps or scaled):
                warnings.warn(
                    "A gradient holds NaN or infinity, so its step was skipped. "
                    "The handler's skipped_steps counts these.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self.skipped_steps += 1
        if finite or scaled:  # AMP's scaler skips the step itself, and lowers the scale
            trainer.update(size, ignore_stale_grad=self.__ignore_stale_grad)
        if not finite:
            gradients.mark_used(parameters)
