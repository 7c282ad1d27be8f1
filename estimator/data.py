"""Sources of batches other than a `DataLoader`, and a sampler for several workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ._checks import check_count
from ._compat import mx
from ._engines import engine_of
from ._shards import sliced

__all__ = ["Batches", "ShardedSampler"]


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
        self._streamed = 0
        self._has_yielded = False
        self._resets: list[Any] = []  # numpy's generator at each reset of a DataIter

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
        return {"streamed": self._streamed, "resets": list(self._resets)}

    def _seek(self, streamed: int, resets: list[Any]) -> None:
        """Go to a `_position`. This disturbs the random generators."""
        one_way = isinstance(self.source, Iterator) and not isinstance(self.source, mx.io.DataIter)
        if streamed < self._streamed and not one_way:
            self._stream, self._streamed = None, 0
        for _ in range(streamed - self._streamed):
            self._next()
        for state in resets[len(self._resets) :]:  # each shuffle starts from the order before
            np.random.set_state(state)
            batches = self._one_pass()
            rolls_over = getattr(self.source, "last_batch_handle", None) == "roll_over"
            deque(islice(batches, None if rolls_over else 1), maxlen=0)

    def _one_pass(self) -> Iterator[Any]:
        source = self.source() if self._call else self.source
        if isinstance(source, mx.io.DataIter):
            if source is self.source and getattr(source, "shuffle", False):
                self._resets.append(np.random.get_state())
            source.reset()
            source = map(partial(_unpadded, source), source)
        elif not _yields_batches(source):
            raise ValueError(
                f"The function given to Batches returned a {type(source).__name__}. "
                "It must return an iterator of batches."
            )
        batches = iter(source)
        first = list(islice(batches, 1))
        if not first and self._has_yielded:
            raise ValueError(
                "The source of Batches is exhausted: it can be iterated only once. Pass the "
                "function that makes the iterator, as in Batches(make_batches), or a list."
            )
        self._has_yielded |= bool(first)
        yield from first
        del first
        yield from batches


class ShardedSampler(mx.gluon.data.Sampler):
    """Gives each worker of `trainer` its own part of `length` samples, with none twice or left out.

    With `shuffle`, all workers draw one new order each epoch from `seed`. On one machine, the
    part is the whole.
    """

    def __init__(self, length: int, trainer: Any, *, shuffle: bool = False, seed: int = 0) -> None:
        if not isinstance(trainer, mx.gluon.Trainer):
            raise ValueError(f"trainer is {trainer!r}. Pass the Trainer that the estimator has.")
        engine = engine_of(trainer)
        self._rank, self._workers = (engine.rank, engine.size) if engine else (0, 1)
        self._length = check_count("length", length, least=0)
        self._shuffle, self._seed, self._epoch = shuffle, check_count("seed", seed, least=0), 0

    def __iter__(self) -> Iterator[int]:
        order = np.arange(self._length)
        if self._shuffle:
            np.random.RandomState([self._seed, self._epoch]).shuffle(order)
        self._epoch += 1
        return iter(order[self._rank :: self._workers].tolist())

    def __len__(self) -> int:
        return len(range(self._rank, self._length, self._workers))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch = state["epoch"]


def _yields_batches(source: Any) -> bool:
    if isinstance(source, (str, bytes, dict, type)) or hasattr(source, "shape"):
        return False
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


def _unpadded(iterator: Any, batch: Any) -> list[Any]:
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
