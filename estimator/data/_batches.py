"""Data other than a `DataLoader`: anything that yields whole batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from .._checks import check_count, warn
from .._mxnet import Batch, Data, generators, mx
from .._mxnet.arrays import sliced
from ._loader import LoaderSource, carried_over, carry_over, sharded_sampler
from ._sampler import ShardedSampler
from ._source import Source, State


class Batches:
    """Makes data for `fit`, `evaluate` and `predict` of anything that yields whole batches.

    `source` is something to iterate once an epoch, a function that returns an iterator, or an
    `mx.io.DataIter`. With `epoch_length`, an epoch is that many batches of one stream, which
    may be endless; a finite one starts over when it ends.
    """

    def __init__(self, source: Any, *, epoch_length: int | None = None) -> None:
        iterable = _yields_batches(source)
        if not (iterable or callable(source)):
            raise ValueError(
                f"Batches needs something that yields batches, but got a {type(source).__name__}. "
                "For whole arrays, use gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), ...)."
            )
        self.source = source
        self.epoch_length = epoch_length
        if epoch_length is not None:
            self.epoch_length = check_count("epoch_length", epoch_length)
        self._call = not iterable
        self._stream: Iterator[Any] | None = None
        self._streamed = 0  # in this pass
        self._has_yielded = False
        self._starts: list[Any] = []  # numpy's generator and the samples carried over, by pass
        self._part_read = False
        self._padding: int | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.epoch_length is None:
            return self._one_pass()
        return (self._next() for _ in range(self.epoch_length))

    def __len__(self) -> int:
        if self.epoch_length is not None:
            return self.epoch_length
        if self._call or not hasattr(self.source, "__len__"):
            raise TypeError("This source does not tell its length. Give Batches an epoch_length.")
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    def _next(self) -> Any:
        for _ in range(2):
            self._stream = self._stream or self._one_pass()
            for batch in self._stream:
                self._streamed += 1
                return batch
            self._stream = None
        raise ValueError("The source of Batches is empty. Give one that yields at least one batch.")

    def _position(self) -> dict[str, Any]:
        carried = carried_over(self.source)
        return {"starts": list(self._starts), "streamed": self._streamed, "carried": carried}

    def _seek(self, starts: list[Any], streamed: int, carried: list[int]) -> None:
        """Go to a `_position`, by making its passes again. This disturbs the random generators."""
        if isinstance(self.source, Iterator) and not isinstance(self.source, mx.io.DataIter):
            deque((self._next() for _ in range(streamed - self._streamed)), maxlen=0)
            return
        in_stream = self.epoch_length is not None and streamed > 0
        # Each of an NDArrayIter's passes starts from the order and the remainder of the one before.
        for generator, _ in starts[len(self._starts) : len(starts) - in_stream] * self._remembers:
            np.random.set_state(generator)
            rolls_over = self.source.last_batch_handle == "roll_over"
            deque(islice(self._one_pass(), None if rolls_over else 1), maxlen=0)
        if in_stream:
            np.random.set_state(starts[-1][0])
            carry_over(self.source, starts[-1][1])
            self._stream = self._one_pass()
            deque((self._next() for _ in range(streamed)), maxlen=0)
        else:
            carry_over(self.source, carried)

    @property
    def _remembers(self) -> bool:
        return isinstance(self.source, mx.io.NDArrayIter)

    def _one_pass(self) -> Iterator[Any]:
        start = np.random.get_state(), carried_over(self.source)
        self._starts = [*self._starts * self._remembers, start]
        self._streamed = 0
        source = self.source() if self._call else self.source
        if isinstance(source, mx.io.DataIter):
            source = self._without_padding(source)
        elif not _yields_batches(source):
            raise ValueError(
                f"The function given to Batches returned a {type(source).__name__}. "
                "It must return an iterator of batches."
            )
        is_empty = True
        for batch in source:
            is_empty, self._has_yielded = False, True
            yield batch
        if is_empty and self._has_yielded:
            raise ValueError(
                "The source of Batches is exhausted: it can be iterated only once. Pass the "
                "function that makes the iterator, as in Batches(make_batches), or a list."
            )

    def _without_padding(self, iterator: Any) -> Iterator[Any]:
        # MXNet's file readers repeat samples if they are reset before they have reached the end.
        reads_file = isinstance(iterator, mx.io.MXDataIter)
        if not reads_file or iterator.first_batch is None:
            if reads_file and self._part_read:
                deque(iterator, maxlen=0)
            iterator.reset()
        self._part_read, padding = True, 0
        for batch in iterator:
            padding += batch.pad or 0
            yield _unpadded(iterator, batch)
        self._part_read = False
        if reads_file and self._padding not in (None, padding):
            warn(
                "This DataIter starts each pass after the samples that padded the last, so "
                "those are left out. Create it with round_batch=False.",
            )
        self._padding = padding


class BatchesSource(Source):
    def _sharded_sampler(self) -> ShardedSampler | None:
        return sharded_sampler(self.data.source)

    def _now(self) -> State:
        return {**super()._now(), "batches": self.data._position()}

    def _restore(self, state: State, mid_epoch: bool) -> None:
        if "batches" in state:
            now = generators.host_state()
            self.data._seek(**state["batches"])
            generators.set_host_state(now)
        super()._restore(state, mid_epoch)


def source_of(data: Data, fast: bool = False) -> Source:
    """`fast` allows the shortcuts."""
    if isinstance(data, mx.gluon.data.DataLoader):
        return LoaderSource(data, fast)
    return BatchesSource(data) if isinstance(data, Batches) else Source(data)


def check_data(data: Any, name: str) -> None:
    if not isinstance(data, (mx.gluon.data.DataLoader, Batches)):
        raise ValueError(
            f"Estimator only support input as Gluon DataLoader, but {name} is a "
            f"{type(data).__name__}. Wrap a DataIter, a list of batches or a generator function "
            "in estimator.Batches(...), or put arrays in a gluon.data.DataLoader."
        )


def _yields_batches(source: Any) -> bool:
    if isinstance(source, (str, bytes, dict, type)) or hasattr(source, "shape"):
        return False
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


def _unpadded(iterator: Any, batch: Batch) -> list[Any]:
    """A `DataBatch` as [data, label], each an array or a list of them."""
    # With "roll_over", `pad` counts real samples that were carried over from the last epoch.
    pad = 0 if getattr(iterator, "last_batch_handle", None) == "roll_over" else batch.pad or 0
    fields = []
    for arrays, role in ((batch.data, "provide_data"), (batch.label, "provide_label")):
        if not arrays:
            continue
        if pad:
            described = getattr(batch, role, None) or getattr(iterator, role, None) or []
            axes = [max((getattr(each, "layout", "") or "").find("N"), 0) for each in described]
            axes += [0] * len(arrays)
            arrays = [sliced(x, axis, 0, x.shape[axis] - pad) for x, axis in zip(arrays, axes)]
        fields.append(arrays[0] if len(arrays) == 1 else list(arrays))
    return fields
