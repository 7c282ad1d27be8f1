"""A sampler for several workers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._checks import check_count
from .._distributed.backends import backend_of
from .._mxnet import Trainer, mx


class ShardedSampler(mx.gluon.data.Sampler):
    """Gives each worker of `trainer` its own part of `length` samples, with none twice or left out.

    With `shuffle`, all workers draw one new order each epoch from `seed`. On one machine, the
    part is the whole.
    """

    def __init__(
        self, length: int, trainer: Trainer, *, shuffle: bool = False, seed: int = 0
    ) -> None:
        if not isinstance(trainer, mx.gluon.Trainer):
            raise ValueError(f"trainer is {trainer!r}. Pass the Trainer that the estimator has.")
        backend = backend_of(trainer)
        self._rank, self._workers = (backend.rank, backend.size) if backend else (0, 1)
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
