"""Names for MXNet's objects in annotations. MXNet has none of its own, so to mypy each is Any."""

from __future__ import annotations

from typing import Any, Protocol

Array = Any  # an NDArray, or an mx.np array
Batch = Any  # whatever a loader yields
Block = Any
Context = Any
Data = Any  # a DataLoader or Batches
Handler = Any  # built on our mixins, or on MXNet's
Metric = Any  # an EvalMetric: ours, MXNet's or the user's
Optimizer = Any
Parameter = Any
Trainer = Any


class Model(Protocol):
    """What code below the handlers sees of an estimator. A handler may replace any part mid-run."""

    net: Block
    val_net: Block
    loss: Block
    val_loss: Block
    trainer: Trainer
    context: list[Context]

    @property
    def train_metrics(self) -> list[Metric]: ...

    @property
    def val_metrics(self) -> list[Metric]: ...
