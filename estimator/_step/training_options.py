"""A batch processor's `train_transform` and `class_weight`, and the calling of the transform."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .._checks import check_call, warn
from .._mxnet import Batch, mx
from .._mxnet.operator_calls import draws_watched
from .class_weights import ClassWeights

Transform = Callable[[Batch], Batch]

# The transform that the batch under way has been through. The step applies it before any
# `fit_batch`, so that an override gets its result. Ours applies it only when called directly.
_applied: ContextVar[Transform | None] = ContextVar("applied_transform", default=None)

_BATCHES_WATCHED = 16


class TrainingOptions(NamedTuple):
    transform: Transform | None
    class_weights: ClassWeights | None


def checked_options(transform: Transform | None, class_weight: object) -> TrainingOptions | None:
    if transform is None and class_weight is None:
        return None
    if transform is not None:
        if isinstance(transform, type) or not callable(transform):
            raise ValueError(
                f"train_transform is {transform!r}. Pass a function that takes a batch and "
                "returns one."
            )
        check_call("train_transform", transform, "the whole batch, as one argument", None)
    return TrainingOptions(transform, None if class_weight is None else ClassWeights(class_weight))


def options_of(processor: object) -> TrainingOptions | None:
    """None unless it is a `BatchProcessor` that was given either option."""
    return getattr(processor, "_BatchProcessor__options", None)


def warn_of_validation_weights(val_processor: object) -> None:
    options = options_of(val_processor)
    if options is not None and options.class_weights is not None:
        warn(
            "val_batch_processor has a class_weight, which has no effect there: it weighs only the "
            "training loss. Give it to batch_processor. To weigh the validation loss, give those "
            "batches a field of weights, and name it in sample_weight=."
        )


def transform_of(model: object) -> Transform | None:
    options = options_of(getattr(model, "batch_processor", None))
    return None if options is None else options.transform


def transformed(transform: Transform | None, batch: Batch) -> Batch:
    """The batch after `transform`, unless it has been through that already."""
    if transform is None or transform is _applied.get():
        return batch
    with mx.autograd.pause():
        result = transform(batch)
    if result is None:
        raise ValueError("train_transform returned None. It must return the new batch.")
    return result


class OptionsGuard:
    """Applies an estimator's transform, and notices what would otherwise go wrong in silence.

    Attributes:
        transform_draws: Whether the transform has been seen to use MXNet's generator.
        has_weighed: Whether a pass has applied the class weights.
    """

    def __init__(self) -> None:
        self.transform_draws = self.has_weighed = False
        self._batches = 0

    @contextmanager
    def training_on(self, batch: Batch, options: TrainingOptions) -> Iterator[Batch]:
        """Surrounds a call of `fit_batch`, and yields the batch to give it."""
        self._batches += 1
        if self._batches <= _BATCHES_WATCHED:
            with draws_watched(self._note_draw):
                batch = transformed(options.transform, batch)
        else:
            batch = transformed(options.transform, batch)
        outer = _applied.set(options.transform)
        try:
            yield batch
        finally:
            _applied.reset(outer)
        if options.class_weights is not None and self._batches == 1 and not self.has_weighed:
            warn(
                "class_weight has no effect, as your own fit_batch computes the loss. Call the "
                "base class's fit_batch from it, or weigh the loss yourself."
            )

    def _note_draw(self) -> None:
        self.transform_draws = True
