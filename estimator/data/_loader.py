"""A `DataLoader` as a source. It skips samples without loading them, by way of its sampler."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from .._mxnet import Batch, Data, generators, mx
from ._array_batches import can_gather, gathered
from ._sampler import ShardedSampler
from ._source import Source, State, skipped

_DATA = mx.gluon.data
# Others may yield more or fewer than their len() says, as MXNet's IntervalSampler does.
_TRUE_TO_LENGTH = (_DATA.SequentialSampler, _DATA.RandomSampler, ShardedSampler)
# Another may leave some out.
_KEEP_SAMPLES = [_DATA.dataloader.default_batchify_fn, _DATA.dataloader.default_mp_batchify_fn]


def _batch_sampler(loader: Data) -> Any:
    return getattr(loader, "_batch_sampler", None)


def _sampler(loader: Data) -> Any:
    """The sampler of single indices, if there is one."""
    return getattr(_batch_sampler(loader), "_sampler", None)


def sharded_sampler(loader: Data) -> ShardedSampler | None:
    return sampler if isinstance(sampler := _sampler(loader), ShardedSampler) else None


def carried_over(loader: Data) -> list[int]:
    """The samples that `last_batch="rollover"` has kept for the next epoch."""
    return list(getattr(_batch_sampler(loader), "_prev", ()))


def carry_over(loader: Data, samples: list[int]) -> None:
    if hasattr(_batch_sampler(loader), "_prev"):
        _batch_sampler(loader)._prev = list(samples)


class LoaderSource(Source):
    def __init__(self, loader: Data, fast: bool) -> None:
        super().__init__(loader)
        self._fast = fast
        self.has_workers = bool(getattr(loader, "_num_workers", 0))
        self.is_sharded = sharded_sampler(loader) is not None

    @property
    def carries_samples_over(self) -> bool:  # type: ignore[override]
        return bool(carried_over(self.data))

    @property
    def _is_plain(self) -> bool:
        return type(self.data).__iter__ is _DATA.DataLoader.__iter__

    @property
    def _follows_its_sampler(self) -> bool:
        """Whether the next pass will be just the batches that the batch sampler yields next."""
        return self._is_plain and getattr(self.data, "_iter", None) is None

    def batches(self) -> Iterator[Batch]:
        if self._fast and can_gather(self.data):
            return gathered(self.data, self._index_batches())
        return iter(self.data)

    def batches_despite_signals(
        self, until_signal: Callable[[Iterator[Batch]], Iterator[Batch]]
    ) -> Iterator[Batch]:
        if not (self.has_workers and self._follows_its_sampler):
            yield from self.batches()
            return
        loader, left = self.data, deque(self.data._batch_sampler)
        for batch in until_signal(self._loaded(iter(list(left)))):
            left.popleft()
            yield batch
        for samples in left:  # in this process
            before = generators.host_state()  # a worker's transforms would not draw from these
            batch = loader._batchify_fn([loader._dataset[index] for index in samples])
            generators.set_host_state(before)
            yield batch

    def _parts(self) -> dict[str, Any]:
        samplers = {"sampler": _sampler(self.data), "batch_sampler": _batch_sampler(self.data)}
        return {**samplers, **super()._parts()}

    def _sharded_sampler(self) -> ShardedSampler | None:
        return sharded_sampler(self.data)

    def _sizes_ahead(self) -> list[list[int]] | None:
        batching, sampler = _batch_sampler(self.data), _sampler(self.data)
        regular = type(batching) is _DATA.BatchSampler and type(sampler) in _TRUE_TO_LENGTH
        if not (regular and self._follows_its_sampler and self.data._batchify_fn in _KEEP_SAMPLES):
            return None
        full, rest = divmod(len(batching._prev) + len(sampler), batching._batch_size)
        keeps_rest = batching._last_batch == "keep" and rest > 0
        return [[batching._batch_size, full], [rest, int(keeps_rest)]]

    def _after(self, skip: int) -> Iterator[Batch]:
        if not self._is_plain:
            return super()._after(skip)
        return self._loaded(skipped(iter(self.data._batch_sampler), skip))

    def _now(self) -> State:
        return {**super()._now(), "carried_over": carried_over(self.data)}

    def _restore(self, state: State, mid_epoch: bool) -> None:
        carry_over(self.data, state["carried_over"])
        super()._restore(state, mid_epoch)

    def _index_batches(self) -> Iterator[list[int]]:
        yield from self.data._batch_sampler  # lazily, so that it shuffles when the loader would

    def _loaded(self, index_batches: Iterator[list[int]]) -> Iterator[Batch]:
        """The loader's batches of these samples."""
        if self._fast and can_gather(self.data):
            return gathered(self.data, index_batches)
        return chain.from_iterable(self._loader_over(index_batches))

    def _loader_over(self, index_batches: Iterator[list[int]]) -> Iterator[Iterable[Batch]]:
        # The loader takes hold of its sampler as it makes its first batch.
        loader, sampler = self.data, self.data._batch_sampler
        loader._batch_sampler, loader._iter = index_batches, None
        try:
            batches = iter(loader)
            first = list(islice(batches, 1))
        finally:
            loader._batch_sampler = sampler
        yield first
        yield batches
