"""A run's handlers by event, and how they hear of an error."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._mxnet import is_ours
from ..events import TrainError


class Listeners(NamedTuple):
    train_begin: Sequence[Any]
    epoch_begin: Sequence[Any]
    batch_begin: Sequence[Any]
    batch_end: Sequence[Any]
    epoch_end: Sequence[Any]
    train_end: Sequence[Any]

    def while_idle(self) -> Listeners:
        """Those that keep count with the other workers, and can do without a batch."""
        begin, end = (
            [each for each in handlers if getattr(each, "_needs_every_step", is_ours(each))]
            for handlers in (self.batch_begin, self.batch_end)
        )
        return self._replace(batch_begin=begin, batch_end=end)


@contextmanager
def told_of_errors(estimator: Any, handlers: list[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for handler in reversed([each for each in handlers if isinstance(each, TrainError)]):
            try:
                handler.train_error(estimator, error=error)
            except Exception as other:  # the first error is the one that the user must see
                warnings.warn(
                    f"{type(handler).__name__}.train_error raised {other!r}", stacklevel=1
                )
        raise
