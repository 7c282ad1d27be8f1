"""MXNet's generator cannot be read, so a seeded run sets it anew wherever it may resume."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

import numpy as np

from .._checks import warn
from .._mxnet import Model, mx
from .._mxnet.dropout import seeded_dropout
from .position import Position


@dataclass
class Seeds:
    seed: int | None = None
    rank: int = 0
    after_every_batch: bool = False  # for a checkpoint may be saved after any

    def reseed_for_epoch(self, position: Position) -> None:
        self._reseed(position.epoch, position.batch - position.batch_in_epoch, 0)

    def reseed_after_batch(self, position: Position) -> None:
        self._reseed(position.epoch, position.batch, 1)

    def reaching_dropout(self, model: Model) -> AbstractContextManager[None]:
        if self.seed is None or all(each.device_type != "gpu" for each in model.context):
            return nullcontext()
        blocks = [model.net, model.val_net, model.loss, model.val_loss]
        return seeded_dropout(blocks, cache(_warn_of_recurrent_dropout))

    def _reseed(self, *point: int) -> None:
        if self.seed is not None:
            sequence = np.random.SeedSequence([self.seed, self.rank, *point])
            mx.random.seed(int(sequence.generate_state(1)[0] >> 1))


def _warn_of_recurrent_dropout() -> None:
    warn(
        "seed= does not reach the dropout inside a recurrent layer on a GPU, which cuDNN draws by "
        "itself, so this run will not repeat or resume exactly. To have it exact, stack layers "
        "with num_layers=1, and put gluon.nn.Dropout between them.",
        RuntimeWarning,
    )
