"""A signal to the whole job kills a loader's workers, whose next batch then never comes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from .._mxnet import generators
from ..data._loader import Feed
from .state import Ending, FetchAbandoned, RunState


def for_training(run: RunState, batches: Iterator[Any]) -> Iterator[Any]:
    """After a signal, the run is paused without the batch."""
    if not (run.feed.has_workers and run.crew.size == 1):
        yield from batches
        return
    yield from _until_signal(run, batches)
    if run.signal:
        run.request_stop(f"received {run.signal}", Ending.PAUSE)


def for_evaluation(run: RunState, feed: Feed) -> Iterator[Any]:
    """An evaluation cannot be paused, so after a signal this process loads the rest."""
    if not (run.catches_signals and feed.has_workers and feed.follows_its_sampler):
        yield from feed.batches()
        return
    loader, left = feed.data, deque(feed.data._batch_sampler)
    for batch in _until_signal(run, feed.loaded(iter(list(left)))):
        left.popleft()
        yield batch
    for samples in left:
        before = generators.host_state()  # a worker's transforms would not have drawn from these
        batch = loader._batchify_fn([loader._dataset[index] for index in samples])
        generators.set_host_state(before)
        yield batch


def _until_signal(run: RunState, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            try:
                run.fetching = True
                if run.signal:
                    return
                batch = next(batches)
            finally:
                run.fetching = False
        except (StopIteration, FetchAbandoned):
            run.fetching = False  # in case the signal came within the `finally`
            return
        yield batch
