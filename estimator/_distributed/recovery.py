"""After an error on one worker, leaves no reduction of gradients unanswered.

One that some worker lacks would keep the rest from hearing of the error, and from ever exiting.
Counting them is no help: the engine skips those that follow an operator that failed.
"""

from __future__ import annotations

import copy
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._mxnet import Parameter, Trainer, mx
from .._mxnet.arrays import zero
from .._mxnet.trainers import trainable

_PASSED_OVER = SimpleNamespace(grad_req="null")


class Recovery:
    def __init__(self, trainer: Trainer) -> None:
        with suppress(Exception):  # this clears the engine's errors, which may be of any type
            mx.nd.waitall()
        self._trainer, self._groups = trainer, getattr(trainer, "_num_groups", 0)  # Horovod's
        # Frozen ones too, where that changes no group: another worker may have thawed them.
        parameters = [p for p in trainer._params if p._differentiable and p._data is not None]
        self._thawed = {p: _thawed(p) for p in (trainable(trainer) if self._groups else parameters)}

    def serve(self) -> None:
        """Add a zero gradient to one more of the others' steps, without waiting for them."""
        self._reduce(self._units(), 0)

    def align(self, rank: int, size: int) -> None:
        """Reduce each gradient until all workers are at the same reduction of it.

        Each sends a marker. They add up to zero only in a round in which all have sent theirs.
        """
        left, nearly_zero = self._units(), _scale(self._trainer, size) / 4
        while left:
            self._reduce(left, 1 if rank else 1 - size)
            sums = [self._thawed[unit[0]]._grad[0].asnumpy() for unit in left]
            left = [unit for unit, x in zip(left, sums) if not (abs(x) < nearly_zero).all()]

    def _units(self) -> list[list[Any]]:
        """The parameters, by the reduction that carries them."""
        parameters, units = list(self._thawed), defaultdict(list)
        groups = np.array_split(range(len(parameters)), self._groups or len(parameters) or 1)
        for group, indices in enumerate(groups):
            for index in indices:
                units[group, np.dtype(parameters[index].dtype)].append(parameters[index])
        return list(units.values())

    def _reduce(self, units: list[list[Any]], value: int) -> None:
        stand_in = copy.copy(self._trainer)
        stand_in._num_groups = min(self._groups, 1)
        for together in units if self._groups else [list(chain(*units))]:
            members = {parameter: self._thawed[parameter] for parameter in together}
            for member in members.values():
                for grad in member._grad:
                    zero(grad)
                if value:
                    member._grad[0].as_nd_ndarray()[:] = value
            stand_in._params = [members.get(p, _PASSED_OVER) for p in self._trainer._params]
            stand_in._allreduce_grads()


def _thawed(parameter: Parameter) -> Any:
    """It keeps its own arrays, by which the engine puts its reductions in order."""
    twin = copy.copy(parameter)
    twin._grad_req, twin._grad = "write", parameter._grad or [x.copy() for x in parameter._data]
    return twin


def _scale(trainer: Trainer, size: int) -> float:
    """What Horovod multiplies a sum of gradients by."""
    divisor = getattr(trainer, "_gradient_predivide_factor", 1)
    return 1 / divisor if getattr(trainer, "_average_in_framework", True) else 1 / size


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and its like, whose exception would break an exchange off midway."""
    handlers, received = {}, []
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda caught, _: received.append(caught))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)
