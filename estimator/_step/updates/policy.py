"""What happens to the gradients before an update, eager or compiled: the checks and clipping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._mxnet import Trainer, trainers
from ..._mxnet.gradients import gradients_computed_once
from ..._mxnet.loss_scaling import one_overflow_check, share_scaler
from ..._mxnet.update_moves import Move, move_update
from .clipping import Clipping
from .eager import EagerUpdate
from .sums import all_finite


class UpdateOptions:
    """The settings of `GradientUpdateHandler`. Pickles hold its attributes by these names."""

    def __init__(
        self, clipping: Clipping, skip_nonfinite: bool = False, ignore_stale_grad: bool = False
    ) -> None:
        self.clipping, self.skip_nonfinite = clipping, skip_nonfinite
        self.ignore_stale_grad = ignore_stale_grad

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases began some of the names with an underscore."""
        vars(self).update({name.lstrip("_"): value for name, value in state.items()})

    def prepare(self, all_trainers: Sequence[Trainer]) -> None:
        """Move the update out of the kvstore, if a setting must see the summed gradients first."""
        flags = {"skip_nonfinite": self.skip_nonfinite, "ignore_stale_grad": self.ignore_stale_grad}
        given = [*self.clipping.given(), *(name for name, flag in flags.items() if flag)]
        is_scaled = share_scaler(all_trainers) is not None
        for trainer in all_trainers:
            if is_scaled:
                move_update(trainer, Move.TO_DEVICES, "AMP loss scaling")
            if given:
                move = Move.TO_DEVICES_IF_POSSIBLE
                move_update(trainer, move, " and ".join(given))


def update_weights(updates: Sequence[EagerUpdate], options: UpdateOptions, size: float) -> bool:
    """Update all the trainers. Returns False if a gradient was not finite, so that none was."""
    ignore_stale_grad = options.ignore_stale_grad
    is_scaled = trainers.loss_scaler(updates[0].trainer) is not None
    # Trainers that share AMP's scaler must all skip the update if the gradients of any overflow.
    shares_scaler = is_scaled and len(updates) > 1
    reads_gradients = options.skip_nonfinite or options.clipping.given() or shares_scaler
    take_step = _check_and_apply if reads_gradients else _apply
    # In these cases `prepare` may have moved the update, so the sums must reach the devices.
    if reads_gradients or is_scaled or ignore_stale_grad:
        computing = [each for update in updates for each in update.computing_gradients()]
        if computing:
            with gradients_computed_once(computing):
                return take_step(updates, options, size)
    return take_step(updates, options, size)


def _apply(updates: Sequence[EagerUpdate], options: UpdateOptions, size: float) -> bool:
    for update in updates:
        update.apply(size, None, options.ignore_stale_grad)
    return True


def _check_and_apply(updates: Sequence[EagerUpdate], options: UpdateOptions, size: float) -> bool:
    ignore_stale_grad = options.ignore_stale_grad
    is_scaled = trainers.loss_scaler(updates[0].trainer) is not None
    sums = [update.reduce(size) for update in updates]
    with one_overflow_check([update.trainer for update in updates]):
        # With AMP the check must come first, as clipping would hide an overflow from the scaler.
        checks_finite = options.skip_nonfinite or is_scaled
        if checks_finite and not all_finite([each for part in sums for each in part.parameters]):
            for update, reduced in zip(updates, sums):
                update.skip(size, reduced, ignore_stale_grad)
            return False
        options.clipping.apply(sums)
        for update, reduced in zip(updates, sums):
            update.apply(size, reduced, ignore_stale_grad)
    return True
