"""The one loop that `fit` and `evaluate` share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from typing import Any

from .._distributed.workers import IDLE, Crew
from .._mxnet import BACKWARD_RACES, is_a, is_ours, mx
from .._mxnet.generators import reseed_mxnet
from .._mxnet.throttle import Throttle
from .._run import interrupts as _fetching
from .._run.dispatch import Listeners, told_of_errors
from .._run.state import Ending, RunState, run_of
from .._run.tracker import Tracker, tracker_for
from .._step.shards import zero_idle_gradients
from ..data._loader import Feed
from ..handlers import EarlyStoppingHandler, MetricHandler, ValidationHandler
from ..metrics import Loss
from ..metrics._losses import SharedSum
from ..metrics._registry import compiled


def _steps(
    estimator: Any,
    batches: Iterator[Any],
    step: Callable[[Any], Any],
    listeners: Listeners,
    tracker: Tracker,
) -> Iterator[list[Any]]:
    """Run each batch between its events, and yield the handlers that asked to end the epoch."""
    throttle, crew = Throttle(estimator), run_of(estimator).crew
    for given in batches:
        batch, called = (None, listeners.while_idle()) if given is IDLE else (given, listeners)
        for handler in called.batch_begin:
            handler.batch_begin(estimator, batch=batch)
        _, label, pred, loss = step(given)
        tracker.update(label, pred, loss)
        yield [
            handler
            for handler in called.batch_end
            if handler.batch_end(estimator, batch=batch, pred=pred, label=label, loss=loss)
        ]
        throttle.add(loss)
        crew.tick()


def _loss_summed_once(tracker: Tracker, listeners: Listeners) -> AbstractContextManager[None]:
    """For the history and the log, unless a handler of the user's could change it in between."""
    for handler in takewhile(is_ours, listeners.batch_end):
        for metric in handler.metrics if isinstance(handler, MetricHandler) else ():
            if type(metric) is Loss:
                return SharedSum(tracker.loss, metric).in_use()
    return nullcontext()


def evaluate(
    estimator: Any, data: Any, handlers: list[Any], batch_axis: int, crew: Crew
) -> dict[str, Any]:
    run = run_of(estimator)
    listeners = Listeners(*estimator._categorize_handlers(handlers))
    tracker = tracker_for(estimator, run.evaluation_name)
    outer_axis, run.evaluation_axis = run.evaluation_axis, batch_axis

    def step(batch: Any) -> Any:
        crew.tick()
        return estimator.evaluate_batch(batch, batch_axis)

    try:
        with (
            told_of_errors(estimator, handlers),
            compiled(tracker.metrics),
            _loss_summed_once(tracker, listeners),
            run.evaluated_weights(),
        ):
            for metric in tracker.metrics:
                metric.reset()
            run.reach("evaluation_begins")
            for handler in listeners.epoch_begin:
                handler.epoch_begin(estimator)
            crew.share_order(data)
            batches = _fetching.for_evaluation(run, Feed(data, estimator.fast_paths))
            for _ in _steps(estimator, batches, step, listeners, tracker):
                run.reach("evaluation_batch_done")
            crew.merge([*tracker.metrics, *tracker.unlogged])
            for handler in listeners.epoch_end:
                handler.epoch_end(estimator)
            if run.active and _is_validation(run, data):
                run.record(tracker.values())
                run.evaluations += 1
            run.reach("evaluation_done")
            return {name: value for name, (_, value) in tracker.readings().items()}
    finally:
        run.evaluation_axis = outer_axis


def _is_validation(run: RunState, data: Any) -> bool:
    """Beside a validation handler, what another handler evaluates is something else."""
    validators = [handler for handler in run.handlers if is_a(handler, ValidationHandler)]
    sets = [getattr(handler, "val_data", data) for handler in validators]
    return run.evaluation_crew is not None or not sets or any(each is data for each in sets)


def fit(estimator: Any, run: RunState, batch_axis: int) -> None:
    listeners = Listeners(*estimator._categorize_handlers(run.handlers))
    # A handler hears of an error unless it has yet to begin, or has already ended.
    under_way = [handler for handler in run.handlers if handler not in listeners.train_begin]
    metrics = [*estimator.train_metrics, *estimator.val_metrics]
    with (
        told_of_errors(estimator, under_way),
        compiled(metrics),
        _loss_summed_once(run.tracker, listeners),
        run.cleanup,
    ):
        run.history._declare(run.tracker.loss.name)
        for handler in run.handlers:
            if hasattr(handler, "_join_run"):
                handler._join_run(estimator)
        for handler in listeners.train_begin:
            under_way.append(handler)
            handler.train_begin(estimator)
        run.epoch = run.position.epoch
        run.reach("started")
        if not run.position.batch_in_epoch:
            run.reach("positioned")
        run.crew.agree(run)
        while run.stop is None or _epoch_end_is_due(run):
            _train_epoch(estimator, run, listeners, batch_axis)
        run.reach("positioned")
        if run.ends_as(Ending.PAUSE):
            run.reach("paused")
        run.history.stop_reason = run.stop.reason
        run.reach("finishing")
        for handler in listeners.train_end:
            handler.train_end(estimator)
            under_way[:] = [other for other in under_way if other is not handler]
        run.reach("event_done")
        mx.nd.waitall()


def _epoch_end_is_due(run: RunState) -> bool:
    """Only after a resume: a checkpoint of the last batch is older than the end of its epoch."""
    position = run.position
    return bool(position.batch_in_epoch) and not (
        position.epoch_closed or run.ends_as(Ending.PAUSE)
    )


def _train_epoch(estimator: Any, run: RunState, listeners: Listeners, batch_axis: int) -> None:
    position = run.position
    run.epoch, position.epoch_closed = position.epoch, False
    reseed_mxnet(estimator, position.epoch, position.batch - position.batch_in_epoch, 0)
    run.tracker.reset()
    for handler in listeners.epoch_begin:
        handler.epoch_begin(estimator)
    run.crew.share_order(run.feed.data)
    batches = run.feed.epoch(position.batch_in_epoch)
    run.reach("positioned")
    run.crew.agree(run)

    def step(batch: Any) -> Any:
        run.crew.before_step(estimator, batch)
        result = (None,) * 4 if batch is IDLE else estimator.fit_batch(batch, batch_axis)
        zero_idle_gradients(estimator.trainer, result[0])
        if BACKWARD_RACES:
            mx.nd.waitall()
        position.batch += 1
        position.batch_in_epoch += 1
        return result

    exhausted = False
    if run.stop is None and not position.epoch_abandoned:
        batches = run.crew.steps(estimator, _fetching.for_training(run, batches))
        for ending in _steps(estimator, batches, step, listeners, run.tracker):
            position.epoch_abandoned |= bool(ending) and not run.ends_as(Ending.LIMIT)
            leaves = run.crew.leaves_epoch(run)
            if run.unscheduled_saves:
                reseed_mxnet(estimator, position.epoch, position.batch, 1)
            run.reach("event_done")
            if leaves:
                break
        else:
            exhausted = True
            _check_progress(estimator, run)
            run.crew.agree(run)
    if not run.ends_as(Ending.PAUSE):
        _end_epoch(estimator, run, listeners, exhausted)


def _end_epoch(estimator: Any, run: RunState, listeners: Listeners, exhausted: bool) -> None:
    position = run.position
    run.crew.merge([*run.tracker.metrics, *run.tracker.unlogged])
    run.reach("batches_done")
    run.crew.compare_weights()
    run.record(run.tracker.values())
    complete = exhausted or position.batch_in_epoch == run.feed.epoch_length
    if complete or position.epoch_abandoned:
        position.epoch += 1
        position.batch_in_epoch, position.epoch_abandoned = 0, False
    else:
        position.epoch_closed = True
    for handler in listeners.epoch_end:
        if handler.epoch_end(estimator):
            # MXNet's users stop like this to resume later, as when their time on a machine is up.
            ending = Ending.FINAL if is_a(handler, EarlyStoppingHandler) else Ending.LIMIT
            unexplained = f"{type(handler).__name__} ended the run", ending
            run.request_stop(*run.proposals.get(id(handler), unexplained))
    run.crew.agree(run)
    run.reach("event_done")


def _check_progress(estimator: Any, run: RunState) -> None:
    if not (
        run.position.batch_in_epoch
        or run.stop
        or estimator.max_epoch
        or any(run.crew.gather(run.feed.carries_samples_over))
    ):
        raise ValueError(
            f"train_data yields no batch, so batches={estimator.max_batch} can never be reached. "
            "Check that the dataset is not empty, nor smaller than a batch that is discarded."
        )
