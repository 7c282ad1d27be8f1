"""Keeps the workers of a run on several machines in step."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, repeat, zip_longest
from typing import Any

import numpy as np

from .._distributed import allgather, replicas, watchdog
from .._distributed.backends import Engine, engine_of
from .._distributed.recovery import Recovery, signals_held
from .._distributed.workers import IDLE, Crew
from .._io import codec
from .._mxnet import contexts_of, is_a, is_ours, trainers
from .._run.state import Ending, RunState, Stop, run_of
from .._step.shards import length_along, zero
from ..batch_processor import first_input, infer_shapes
from ..data._loader import sharded_sampler
from ..events import BatchBegin, BatchEnd
from ..history import plain
from ..metrics._base import Compiled

# A talk costs as much as a small step, so unless it must be each batch, it is one in so many.
TALK_PERIOD = 16


class WorkerError(RuntimeError):
    """Another worker has failed."""


def crew_for(trainer: Any) -> Crew:
    engine = engine_of(trainer)
    if engine is None:
        return Crew()
    try:
        if trainer._compression_params:
            raise ValueError(
                "Agreement among workers cannot work with compression_params. Leave them out."
            )
        trainers.update_on_devices(trainer, "Agreement among workers")
    except ValueError as error:
        warnings.warn(
            f"{error} Until then each worker has its own metrics and its own reasons to stop, "
            "and none can save a checkpoint.",
            RuntimeWarning,
            stacklevel=3,
        )
        return Crew()
    if engine.averages and len(contexts_of(trainer)) > 1:
        raise ValueError(
            "Horovod reduces the gradients of one context a process, and this net has "
            f"{len(contexts_of(trainer))}. Launch one worker for each device."
        )
    return Team(engine, trainer) if engine.size > 1 else Crew()


class Team(Crew):
    def __init__(self, engine: Engine, trainer: Any) -> None:
        self._engine, self._trainer = engine, trainer
        self.rank, self.size = engine.rank, engine.size
        self._ticks = 0
        self._logger = logging.getLogger()
        self._shared_duties: set[str] = set()
        self._talk_each_batch = self._talk_now = self._has_started = self._has_failed = False
        self._own_update = False
        self._limits: set[int] = set()
        self._samples = (0, 0)  # of this step: this worker's, and all workers'

    @contextmanager
    def joined(self, estimator: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(watchdog.watching(self.rank, lambda: self._ticks))
            self._logger = estimator.logger
            if not self.first:
                estimator.logger.addFilter(_errors_only)
                stack.callback(estimator.logger.removeFilter, _errors_only)
            try:
                self._compare_handlers(run_of(estimator))
                yield
            except BaseException as error:
                if not self._has_failed:
                    cause = f"{type(error).__name__}: {error}"
                    # Now, for if another worker is dead, this one never gets to raise it.
                    estimator.logger.error("Worker %d failed with %s", self.rank, cause)
                    with suppress(Exception):
                        self._talk(None, cause)
                raise
            self.gather(None)  # so that an error in the last handler is heard too

    def sharing(self, duty: str) -> Crew:
        return self if duty in self._shared_duties else Crew()

    def tick(self) -> None:
        self._ticks += 1

    def gather(self, value: Any) -> list[Any]:
        replies = self._talk(value)
        for rank, (_, error) in enumerate(replies):
            if error is not None:
                raise WorkerError(f"Worker {rank} failed, so this one stops too. It had {error}")
        return [reply[0] for reply in replies]

    def merge(self, metrics: list[Any]) -> None:
        contexts = contexts_of(self._trainer)  # arrays come from others' GPUs to this one's
        encoder = codec.Encoder(contexts)
        replies = self.gather((encoder.encode([_counts(x) for x in metrics]), encoder.arrays))
        by_worker = [codec.decode(counts, arrays, contexts) for counts, arrays in replies]
        for metric, states in zip(metrics, zip(*by_worker)):
            if hasattr(metric, "merge"):
                other = object.__new__(type(metric))
                vars(other).update(vars(copy.deepcopy(metric)))
                metric.load_state_dict(states[0])  # all add in one order, to get the same bits
                for state in states[1:]:
                    other.load_state_dict(state)
                    metric.merge(other)
            else:
                for name in states[0]:
                    setattr(metric, name, np.sum([each[name] for each in states], axis=0).tolist())

    def agree(self, run: RunState) -> None:
        self._talk_now = False
        stop = run.stop and [run.stop.reason, run.stop.ending.value]
        replies = self.gather([stop, run.position.epoch_abandoned])
        run.stop = None
        for rank, (theirs, abandoned) in enumerate(replies):
            run.position.epoch_abandoned |= abandoned
            if theirs:
                if not (stop or run.stop):  # that worker's own log is silent
                    self._logger.warning("Worker %d stops the run: %s", rank, theirs[0])
                run.request_stop(*Stop(theirs[0], Ending(theirs[1])))

    def compare_weights(self) -> None:
        trained = trainers.trainable(self._trainer) if self._has_started else []
        replicas.compare_weights(self, trained)

    def share_order(self, data: Any) -> None:
        sampler = sharded_sampler(data)
        passes = max(self.gather(0 if sampler is None else sampler._epoch))
        if sampler is not None:
            sampler._epoch = passes

    def agree_after_this_batch(self) -> None:
        self._talk_now = True

    def is_turn_to_talk(self, run: RunState) -> bool:
        batch = run.position.batch
        return self._talk_each_batch or batch % TALK_PERIOD == 0 or batch in self._limits

    def leaves_epoch(self, run: RunState) -> bool:
        if not (self._talk_now or self.is_turn_to_talk(run)):
            return False
        self.agree(run)
        return super().leaves_epoch(run)

    def steps(self, estimator: Any, batches: Iterator[Any]) -> Iterator[Any]:
        run = run_of(estimator)
        limits = [run.position.batch + n for n in _batches_left(run.handlers)]
        plans, all_limits = zip(*self.gather([run.feed.batch_sizes, limits]))
        self._limits = {limit for each in all_limits for limit in each}
        planned: list[Any] = []
        run.feed.epoch_length = None
        if None not in plans:  # the sizes are known ahead, so no step needs a talk
            run.feed.epoch_length = max(sum(count for _, count in plan) for plan in plans)
            by_worker = [[size for size, count in plan for _ in range(count)] for plan in plans]
            planned = list(zip_longest(*by_worker, fillvalue=0))[run.position.batch_in_epoch :]
        for sizes in chain(planned, repeat(None)):
            batch = next(batches, IDLE)
            sizes = sizes or self.gather(_samples_in(estimator, batch))
            if not any(sizes):
                return
            if self._own_update and len(set(sizes)) > 1:
                raise ValueError(
                    f"The workers have batches of {list(sizes)} samples, and an update handler of "
                    "your own would let their weights drift apart. Use the default one, or give "
                    "all workers batches of equal size and number."
                )
            self._samples = sizes[self.rank], sum(sizes)
            yield batch

    def before_step(self, estimator: Any, batch: Any) -> None:
        if not self._has_started:
            self._start(estimator, batch)

    def step_size(self, trainer: Any, size: int, mark_fresh: bool) -> float:
        mine, everyone = self._samples
        for parameter in trainers.trainable(trainer) if size != mine or not size else ():
            for array, grad in zip(parameter._data, parameter.list_grad()):
                if size:
                    grad *= mine / size  # to the sum over samples, whatever shape the loss has
                else:
                    zero(grad)
                    array._fresh_grad = mark_fresh
        return everyone / self.size if self._engine.averages else everyone

    def share_weights(self, estimator: Any, data: Any) -> None:
        if "validation" in self._shared_duties and not self._has_started:
            self._start(estimator, next(iter(data), IDLE))

    def _start(self, estimator: Any, batch: Any) -> None:
        if batch is not IDLE:
            infer_shapes(estimator, batch)
        if not run_of(estimator).resumed:
            replicas.send_weights(self, estimator)
            replicas.send_optimizer(self, self._trainer)
        self.gather(None)  # no worker takes a step until all are able to
        trainers.start(self._trainer)
        self._has_started = True

    def _compare_handlers(self, run: RunState) -> None:
        duties: dict[str, list[Any]] = {"checkpoints": [], "validation": []}
        for handler in run.handlers:
            if hasattr(handler, "_duty"):
                name, schedule = handler._duty()
                duties[name].append(schedule)
        by_batch = [h for h in run.handlers if is_a(h, BatchBegin) or is_a(h, BatchEnd)]
        foreign = not all(map(is_ours, by_batch))
        own_update = not any(getattr(h, "_steps_with_crew", False) for h in run.handlers)
        replies = self.gather([duties, foreign, own_update])
        self._shared_duties = {d for d in duties if all(r[0][d] == duties[d] for r in replies)}
        self._talk_each_batch = any(reply[1] for reply in replies)
        self._own_update = any(reply[2] for reply in replies)

    def _talk(self, value: Any, error: str | None = None) -> list[Any]:
        with signals_held():
            recovery = None
            if error is not None and self._has_started:
                # The others may take a period's steps before they next listen, and the engine
                # may have skipped some of ours.
                recovery = Recovery(self._trainer)
                recovery.serve(2 * TALK_PERIOD)
            replies = allgather.gather(self._engine, [value, error])
            self.tick()
            if any(reply[1] is not None for reply in replies):
                self._has_failed = True
                if self._has_started:
                    (recovery or Recovery(self._trainer)).align(self.rank, self.size)
        return replies


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _batches_left(handlers: list[Any]) -> list[int]:
    stoppers = [each for each in handlers if getattr(each, "_counts_batches", False)]
    return [each.max_batch - each.current_batch for each in stoppers if each.max_batch]


def _samples_in(estimator: Any, batch: Any) -> int:
    if batch is IDLE:
        return 0
    data = first_input(estimator, batch)
    return 1 if data is None else length_along(data, estimator.batch_axis)


def _counts(metric: Any) -> dict[str, Any]:
    if hasattr(metric, "merge"):
        return metric.state_dict()
    stored = (name for name in Compiled._state if name in vars(metric))
    return {name: plain(vars(metric)[name]) for name in stored}
