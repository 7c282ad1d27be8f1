"""One training step, as `fit` and `train_step` both take it: the gradients, and then the update.

Handlers run between the two halves, so `GradientUpdateHandler` calls the second.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._checks import warn
from .._distributed import replicas
from .._distributed.workers import IDLE
from .._mxnet import BACKWARD_RACES, Batch, Model, Trainer, mx, trainers
from .._mxnet.blocks import static_statistics
from .._mxnet.parameters import is_deferred, trained_by, trainers_of
from .._mxnet.throttle import python_operators_are_running
from .._run import Run, run_of
from . import gradients
from .fast._driver import fence
from .fast.optimizer import fast_step
from .gradients import Clipping, Reduced
from .shards import zero_idle_gradients

if TYPE_CHECKING:
    from ..estimator import Estimator


class StepResult(NamedTuple):
    """Each has an entry for each device, or is None on a worker that has run out of batches."""

    data: Any = None
    label: Any = None
    pred: Any = None
    loss: Any = None


def compute_gradients(estimator: Estimator, batch: Batch, batch_axis: int) -> StepResult:
    if batch is IDLE:
        return StepResult()
    fence(static_statistics(estimator.net) + static_statistics(estimator.loss))
    listed = trainers_of(estimator)
    taken = list(map(trainers.updates_taken, listed)) if len(listed) > 1 else ()
    result = StepResult(*estimator.fit_batch(batch, batch_axis))
    for index, before in enumerate(taken):
        if trainers.updates_taken(listed[index]) != before:
            _warn_of_second_step(estimator, index)
    fence(static_statistics(estimator.net) + static_statistics(estimator.loss))
    zero_idle_gradients(estimator, result.data)  # a fit_batch of the user's may not have
    if BACKWARD_RACES or python_operators_are_running():
        mx.nd.waitall()
    return result


def _warn_of_second_step(estimator: Estimator, index: int) -> None:
    if any(traits.takes_the_step for traits in run_of(estimator).handlers.traits()):
        warn(
            f"fit_batch has stepped trainer[{index}], which the estimator steps after it too. "
            "Leave it out of the list, and save it with CheckpointHandler(also=...)."
        )


class Update:
    """Turns the gradients into new weights."""

    def __init__(
        self, clipping: Clipping, skip_nonfinite: bool = False, ignore_stale_grad: bool = False
    ) -> None:
        self._clipping, self._skip_nonfinite = clipping, skip_nonfinite
        self.ignore_stale_grad = ignore_stale_grad

    def prepare(self, listed: Sequence[Trainer]) -> None:
        """Some settings must see the reduced gradients before any weight changes."""
        flags = {
            "skip_nonfinite": self._skip_nonfinite,
            "ignore_stale_grad": self.ignore_stale_grad,
        }
        options = [*self._clipping.given(), *(name for name, flag in flags.items() if flag)]
        for trainer in listed:
            if trainers.loss_scaler(trainer) is not None:
                if len(listed) > 1:
                    raise ValueError(
                        "AMP's loss scaling cannot work with several trainers, as its scaler "
                        "watches the gradients of one. Use one trainer, or leave out "
                        "amp.init_trainer and give the optimizers multi_precision=True."
                    )
                trainers.update_on_devices(trainer, "AMP loss scaling")
            if options:
                trainers.update_within_reach(trainer, " and ".join(options))

    def apply(self, listed: Sequence[Trainer], run: Run, size: float, fast: bool) -> bool:
        """False if `skip_nonfinite` skipped it. `size` is what the gradients are divided by."""
        finite, scaled = True, trainers.loss_scaler(listed[0]) is not None
        is_inspected = bool(self._skip_nonfinite or self._clipping.given())
        held_back = []  # until the gradients of all have been seen
        for trainer in listed:
            if self.ignore_stale_grad:
                gradients.even_out_stale(trainer, run.workers)
                trainers.start(trainer)
            if is_inspected or (self.ignore_stale_grad and trainers.updates_in_store(trainer)):
                held_back.append(trainer)
            elif fast and fast_step(trainer, size):
                pass
            elif self.ignore_stale_grad:
                trainer.step(size, ignore_stale_grad=True)
            else:
                trainer.step(size)  # a subclass's step may take nothing else
        if held_back:
            finite = self._guarded(held_back, size, scaled, fast)
        for trainer in listed:
            trainers.zero_added_gradients(trainer)
        run.updates += finite and not scaled  # AMP's scaler may have skipped it, unseen
        return finite or not self._skip_nonfinite

    def _guarded(self, listed: Sequence[Trainer], size: float, scaled: bool, fast: bool) -> bool:
        parts = [_reduce(trainer, size) for trainer in listed]
        everything = [parameter for part in parts for parameter in part.parameters]
        finite = not (self._skip_nonfinite or scaled) or gradients.all_finite(everything)
        if finite:
            self._clipping.apply(parts)
        for trainer, (parameters, _, in_store) in zip(listed, parts):
            if finite and in_store:
                stale = {*trainers.trainable(trainer)} - {*parameters}
                trainers.step_in_store(trainer, size, [*stale] if self.ignore_stale_grad else [])
            # AMP's scaler skips the step itself, and lowers the scale.
            elif (finite or scaled) and not (fast and fast_step(trainer, size, reduce=False)):
                trainer.update(size, ignore_stale_grad=self.ignore_stale_grad)
            if in_store or not finite:
                gradients.mark_used(parameters)
        return finite


def _reduce(trainer: Trainer, size: float) -> Reduced:
    trainers.start(trainer)
    parameters, in_store = gradients.fresh(trainer), trainers.updates_in_store(trainer)
    if in_store:
        gradients.sum_on_first_device(parameters)
    else:
        trainer.allreduce_grads()
    return Reduced(parameters, trainers.gradient_scale(trainer) / size, in_store)


def update_mark(model: Model, run: Run) -> tuple[int, int]:
    """Changes at every update, be it by `Update` or by the user's own call of a trainer."""
    return run.updates, sum(map(trainers.updates_taken, trainers_of(model)))


def infer_shapes(estimator: Estimator, batch: Batch) -> None:
    """Finish a deferred initialisation, by a forward pass that changes nothing else."""
    if any(map(is_deferred, trained_by(trainers_of(estimator)))):
        stand_in = copy.copy(estimator)
        stand_in.val_net, stand_in.val_loss = estimator.net, estimator.loss
        stand_in.evaluate_batch(batch, estimator.batch_axis)


def start_workers(estimator: Estimator, run: Run, batch: Batch) -> None:
    """Give all workers the first one's weights. `batch` is to tell their shapes."""
    if batch is not IDLE:
        infer_shapes(estimator, batch)
    if not run.resumed:
        replicas.send_weights(run.workers, estimator)
        for trainer in trainers_of(estimator):
            replicas.send_optimizer(run.workers, trainer)
    run.workers.start()
