"""An update by the trainer's own methods, which serve every trainer."""

from __future__ import annotations

from ..._mxnet import Parameter, Trainer, trainers
from ..._mxnet.parameters import computing_gradients
from .sums import Reduced, mark_used, sum_on_first_device, with_fresh_gradients


class EagerUpdate:
    """Updates one trainer's weights. `CompiledUpdate` inherits this interface.

    A step is either `apply` alone, or `reduce` followed by `apply` or `skip`. In each, `size` is
    what the gradients are divided by.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def computing_gradients(self) -> list[Parameter]:
        """The trained parameters that override `list_grad`."""
        return computing_gradients(trainers.trainable(self.trainer))

    def reduce(self, size: float) -> Reduced:
        """Sum the gradients, so that they can be read and changed before the weights are."""
        trainer = self.trainer
        trainers.start(trainer)
        parameters, in_store = with_fresh_gradients(trainer), trainers.update_site(trainer).is_store
        if in_store:
            sum_on_first_device(parameters)
        else:
            self._sum_on_each_device()
        return Reduced(parameters, trainers.gradient_scale(trainer) / size, in_store)

    def _sum_on_each_device(self) -> None:
        self.trainer.allreduce_grads()

    def apply(self, size: float, reduced: Reduced | None, ignore_stale_grad: bool) -> None:
        """Update the weights. `reduced` is what `reduce` returned, or None if it was not called."""
        trainer = self.trainer
        if reduced is None and not ignore_stale_grad:
            trainer.step(size)  # a subclass's `step` may accept no other argument
        elif trainers.update_site(trainer).is_store:
            used = with_fresh_gradients(trainer)
            stale = {*trainers.trainable(trainer)} - {*used} if ignore_stale_grad else ()
            trainers.step_in_store(trainer, size, [*stale])
            mark_used(used)  # the trainer does not, when its kvstore updates
        elif reduced is None:
            trainer.step(size, ignore_stale_grad=True)
        else:
            trainer.update(size, ignore_stale_grad=ignore_stale_grad)

    def skip(self, size: float, reduced: Reduced, ignore_stale_grad: bool) -> None:
        """Discard gradients that are not finite."""
        if trainers.loss_scaler(self.trainer) is not None:
            # AMP's scaler finds the overflow in this call, skips the update and lowers its scale.
            self.trainer.update(size, ignore_stale_grad=ignore_stale_grad)
        mark_used(reduced.parameters)
