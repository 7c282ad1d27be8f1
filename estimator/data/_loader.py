"""Draws each epoch's batches, and can take an epoch up again in the middle."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from .._mxnet import generators, mx
from ._array_batches import can_gather, gathered
from ._batches import Batches, ShardedSampler

_LOADER = mx.gluon.data.DataLoader
# Others may yield more or fewer than their len() says, as MXNet's IntervalSampler does.
_TRUE_TO_LENGTH = (mx.gluon.data.SequentialSampler, mx.gluon.data.RandomSampler, ShardedSampler)
_KEEP_SAMPLES = [  # another may leave some out
    getattr(mx.gluon.data.dataloader, f"default_{kind}batchify_fn") for kind in ("", "mp_")
]


def check_data(data: Any, name: str) -> None:
    if not isinstance(data, (_LOADER, Batches)):
        raise ValueError(
            f"Estimator only support input as Gluon DataLoader, but {name} is a "
            f"{type(data).__name__}. Wrap a DataIter, a list of batches or a generator function "
            "in estimator.Batches(...), or put arrays in a gluon.data.DataLoader."
        )


def is_sharded(data: Any) -> bool:
    return isinstance(Feed(data, fast=False).sampler, ShardedSampler)


def sharded_sampler(data: Any) -> ShardedSampler | None:
    """That of a loader, or of the loader inside `Batches`."""
    sampler = Feed(data.source if isinstance(data, Batches) else data, fast=False).sampler
    return sampler if isinstance(sampler, ShardedSampler) else None


def _skip(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    deque(islice(iterator, count), maxlen=0)
    return iterator


class Feed:
    def __init__(self, data: Any, fast: bool) -> None:
        self.data, self._fast = data, fast
        self._epoch_start: dict[str, Any] | None = None
        self._resumed_at: dict[str, Any] | None = None
        self.epoch_length: int | None = None
        self.batch_sizes: list[list[int]] | None = None  # this epoch's, as [size, how many]

    @property
    def sampler(self) -> Any:
        """The sampler of single indices, if there is one."""
        return getattr(self._batch_sampler, "_sampler", None)

    @property
    def _batch_sampler(self) -> Any:
        return (
            None if isinstance(self.data, Batches) else getattr(self.data, "_batch_sampler", None)
        )

    @property
    def carries_samples_over(self) -> bool:
        return bool(getattr(self._batch_sampler, "_prev", None))

    @property
    def has_workers(self) -> bool:
        return bool(getattr(self.data, "_num_workers", 0))

    @property
    def _is_plain_loader(self) -> bool:
        return type(self.data).__iter__ is _LOADER.__iter__

    @property
    def follows_its_sampler(self) -> bool:
        """Whether the next pass will be just the batches that the batch sampler yields next."""
        has_begun_to_load = getattr(self.data, "_iter", None) is not None
        return self._is_plain_loader and not has_begun_to_load

    def length(self) -> int | None:
        """The batches in the next epoch, if the data tells."""
        try:
            return len(self.data)
        except (TypeError, AttributeError, NotImplementedError):
            return None

    def batches(self) -> Iterator[Any]:
        if self._fast and can_gather(self.data):
            return gathered(self.data, self._index_batches())
        return iter(self.data)

    def loaded(self, index_batches: Iterator[Any]) -> Iterator[Any]:
        """The loader's batches of these samples."""
        loader = self.data
        if self._fast and can_gather(loader):
            return gathered(loader, index_batches)
        return chain.from_iterable(self._loader_over(index_batches))

    def epoch(self, done: int) -> Iterator[Any]:
        """The batches of an epoch after the first `done`, in the order that they had."""
        if self._resumed_at is not None:
            self._restore(self._resumed_at, done > 0)
            self._resumed_at = None
        self._epoch_start = self._now()
        self.epoch_length, self.batch_sizes = self.length(), self._sizes_ahead()
        if not done:
            return self.batches()
        if not self._is_plain_loader:
            return _skip(iter(self.data), done)
        return self.loaded(_skip(iter(self._batch_sampler), done))

    def state_dict(self, mid_epoch: bool) -> dict[str, Any] | None:
        """What it takes to draw the epoch under way again, or else the next one."""
        return self._resumed_at or (self._epoch_start if mid_epoch else self._now())

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._resumed_at = state

    def stateful(self) -> dict[str, Any]:
        source = getattr(self.data, "source", None)
        parts = {"sampler": self.sampler, "batch_sampler": self._batch_sampler, "source": source}
        return {name: part for name, part in parts.items() if hasattr(part, "load_state_dict")}

    def _sizes_ahead(self) -> list[list[int]] | None:
        batching = self._batch_sampler
        regular = (
            type(batching) is mx.gluon.data.BatchSampler and type(self.sampler) in _TRUE_TO_LENGTH
        )
        if not (regular and self.follows_its_sampler and self.data._batchify_fn in _KEEP_SAMPLES):
            return None
        full, rest = divmod(len(batching._prev) + len(self.sampler), batching._batch_size)
        return [
            [batching._batch_size, full],
            [rest, int(batching._last_batch == "keep" and rest > 0)],
        ]

    def _index_batches(self) -> Iterator[Any]:
        yield from self._batch_sampler  # lazily, so that it shuffles when the loader would

    def _loader_over(self, index_batches: Iterator[Any]) -> Iterator[Any]:
        # The loader takes hold of its sampler as it makes its first batch.
        loader, sampler = self.data, self._batch_sampler
        loader._batch_sampler, loader._iter = index_batches, None
        try:
            batches = iter(loader)
            first = list(islice(batches, 1))
        finally:
            loader._batch_sampler = sampler
        yield first
        yield batches

    def _now(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self.stateful().items()}
        state["random"] = generators.host_state()
        state["carried_over"] = list(getattr(self._batch_sampler, "_prev", ()))
        if isinstance(self.data, Batches):
            state["batches"] = self.data._position()
        return state

    def _restore(self, state: dict[str, Any], mid_epoch: bool) -> None:
        if isinstance(self.data, Batches) and "batches" in state:
            now = generators.host_state()
            self.data._seek(**state["batches"])
            generators.set_host_state(now)
        if mid_epoch:
            generators.set_host_state(state["random"])
        if hasattr(self._batch_sampler, "_prev"):
            self._batch_sampler._prev = list(state["carried_over"])
        for name, part in self.stateful().items():
            if name in state:
                part.load_state_dict(state[name])
