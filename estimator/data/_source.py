"""Draws each epoch's batches, and can take an epoch up again in the middle."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from .._distributed.workers import Workers
from .._mxnet import Batch, Data, generators
from ._sampler import ShardedSampler

# Checkpoints store this under the keys "random", "carried_over", "batches", and those of `parts`.
State = dict[str, Any]


def skipped(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    deque(islice(iterator, count), maxlen=0)
    return iterator


class Source:
    """For data that can only be iterated. Subclasses know more of a `DataLoader` and `Batches`."""

    has_workers = False
    carries_samples_over = False
    is_sharded = False  # among the workers, so that all of them must take part in a pass

    def __init__(self, data: Data) -> None:
        self.data = data
        self.epoch_length: int | None = None
        self.batch_sizes: list[list[int]] | None = None  # this epoch's, as [size, how many]
        self._epoch_start: State | None = None
        self._resumed_at: State | None = None

    def length(self) -> int | None:
        """The batches in the next epoch, if the data tells."""
        try:
            return len(self.data)
        except (TypeError, AttributeError, NotImplementedError):
            return None

    def batches(self) -> Iterator[Batch]:
        return iter(self.data)

    def batches_despite_signals(
        self, until_signal: Callable[[Iterator[Batch]], Iterator[Batch]]
    ) -> Iterator[Batch]:
        """All of a pass, though a signal kill the processes that load it."""
        return self.batches()

    def epoch(self, skip: int) -> Iterator[Batch]:
        """The batches of an epoch after the first `skip`, in the order that they had."""
        if self._resumed_at is not None:
            self._restore(self._resumed_at, mid_epoch=skip > 0)
            self._resumed_at = None
        self._epoch_start = self._now()
        self.epoch_length, self.batch_sizes = self.length(), self._sizes_ahead()
        return self._after(skip) if skip else self.batches()

    def share_order(self, workers: Workers) -> None:
        """Have all shuffle alike, though an error or a peek took some a pass further."""
        sampler = self._sharded_sampler()
        passes = max(workers.gather(0 if sampler is None else sampler._epoch))
        if sampler is not None:
            sampler._epoch = passes

    def state_dict(self, mid_epoch: bool) -> State | None:
        """What it takes to draw the epoch under way again, or else the next one."""
        return self._resumed_at or (self._epoch_start if mid_epoch else self._now())

    def load_state_dict(self, state: State | None) -> None:
        self._resumed_at = state

    def stateful_parts(self) -> dict[str, Any]:
        return {name: x for name, x in self._parts().items() if hasattr(x, "load_state_dict")}

    def _parts(self) -> dict[str, Any]:
        return {"source": getattr(self.data, "source", None)}

    def _sharded_sampler(self) -> ShardedSampler | None:
        return None

    def _sizes_ahead(self) -> list[list[int]] | None:
        return None

    def _after(self, skip: int) -> Iterator[Batch]:
        return skipped(iter(self.data), skip)

    def _now(self) -> State:
        state = {name: part.state_dict() for name, part in self.stateful_parts().items()}
        return {**state, "random": generators.host_state(), "carried_over": []}

    def _restore(self, state: State, mid_epoch: bool) -> None:
        if mid_epoch:
            generators.set_host_state(state["random"])
        for name, part in self.stateful_parts().items():
            if name in state:
                part.load_state_dict(state[name])
