"""One pass over evaluation data, during a run or outside one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._mxnet import Batch, Data
from .._mxnet.blocks import blocks_in
from .._mxnet.branches import SIGNS_OF_A_MISMATCH, branches, examine_older_graphs, modes_followed
from .._mxnet.throttle import Throttle
from .._run import Dispatcher, Evaluation, Run, traits_of
from .._run.metric_adapter import resets_noticed
from .._run.tracker import tracker_for
from ..data._source import Source
from ..metrics._registry import as_compiled
from .branch_fallback import REMEDY, BranchFallback

if TYPE_CHECKING:
    from ..estimator import Estimator


def evaluate(
    estimator: Estimator, run: Run, evaluation: Evaluation, source: Source, handlers: Dispatcher
) -> dict[str, Any]:
    tracker, throttle = tracker_for(estimator, evaluation.name), Throttle(estimator.fast_paths)
    observers = Dispatcher(estimator, run.evaluation_observers)
    examine_older_graphs(estimator.val_net, estimator.val_loss)
    fallback = BranchFallback(estimator)

    def reset() -> None:
        tracker.reset()
        for metric in tracker.metrics:
            metric.reset()

    def score(batch: Batch) -> tuple[Any, Any, Any]:
        try:
            _, label, pred, loss = fallback.call(
                estimator.evaluate_batch, batch, evaluation.batch_axis
            )
        except SIGNS_OF_A_MISMATCH as error:
            _explain_branch(estimator, error)
            raise
        tracker.update(label, pred, loss)
        handlers.batch_end(batch, label, pred, loss)
        return label, pred, loss

    with (
        modes_followed(),
        _under_way(run, evaluation),
        handlers.notify_on_error(),
        as_compiled(tracker.metrics),
        resets_noticed(tracker.metrics),
        tracker.sharing_loss(handlers.metrics_fed_first()),
        run.handlers.evaluated_weights(),
    ):
        reset()
        observers.epoch_begin()
        handlers.epoch_begin()
        source.share_order(evaluation.workers)
        if run.active and _is_validation(run, source.data):
            source.limit = run.validation_limit
        for batch in source.limited(lambda: _batches(run, source)):
            handlers.batch_begin(batch)
            label, pred, loss = fallback.batch(score, batch, undo=reset)
            observers.batch_end(batch, label, pred, loss)
            throttle.add(loss)
            evaluation.workers.tick()
            run.workers.tick()
        tracker.merge(evaluation.workers)
        handlers.epoch_end()
        if run.active and _is_validation(run, source.data):
            run.record_metrics(tracker)
            if run.validation is not None:
                run.validation.is_recorded = True
        observers.epoch_end()
        values = {name: value for name, (_, value) in tracker.readings().items()}
        return values | {alias: values[name] for alias, name in tracker.aliases.items()}


def _explain_branch(estimator: Estimator, error: Exception) -> None:
    """Raise a clearer error, if the likely cause is that the net has a branch for inference."""
    if estimator.val_loss is estimator.loss and any(map(branches, blocks_in(estimator.val_net))):
        raise ValueError(
            f"Validation failed: {error}\nThe net asks autograd whether it is training, and "
            f"validation takes its branch for inference. {REMEDY}"
        ) from error


@contextmanager
def _under_way(run: Run, evaluation: Evaluation) -> Iterator[None]:
    """Make this the run's current evaluation. A handler may start another within it."""
    outer, run.evaluation = run.evaluation, evaluation
    run.evaluations += 1
    try:
        yield
    finally:
        run.evaluation = outer


def _batches(run: Run, source: Source) -> Iterator[Batch]:
    """The batches, also after a signal that pauses the run: an evaluation cannot be resumed."""
    if run.interrupts.are_caught:
        return source.batches_despite_signals(run.interrupts.until_signal)
    return source.batches()


def _is_validation(run: Run, data: Data) -> bool:
    """Whether this evaluation's metrics are the run's validation metrics, to go in the history.

    If a run has a validation handler, an evaluation of other data by another handler is not.
    """
    validators = [each for each in run.handlers if traits_of(each).role == "validation"]
    sets = [getattr(handler, "val_data", data) for handler in validators]
    return run.validation is not None or not sets or any(each is data for each in sets)
