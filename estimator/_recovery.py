"""After an error on one worker, leaves no reduction of gradients unanswered.

One that some worker lacks would keep the rest from hearing of the error, and from ever exiting.
Counting them is no help: the engine skips those that follow an operator that failed.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ._compat import mx
from ._shards import zero
from ._trainer import trainable

# Horovod may scale gradients before it adds them, so a sum of zero need not be exact.
_NEARLY_ZERO = 1e-5


def serve(trainer: Any, steps: int) -> None:
    """Add a zero gradient to the others' next `steps`, without waiting for them."""
    _clear_errors()
    for _ in range(steps):
        _reduce(trainer, trainable(trainer), 0)


def align(trainer: Any, rank: int, size: int) -> None:
    """Reduce each gradient until all workers are at the same reduction of it.

    Each sends a marker. The markers add up to zero only in a round in which all have sent theirs.
    """
    _clear_errors()
    left = trainable(trainer)
    while left:
        _reduce(trainer, left, 1 if rank else 1 - size)
        left = [p for p in left if not (abs(p._grad[0].asnumpy()) < _NEARLY_ZERO).all()]


def _clear_errors() -> None:
    with suppress(Exception):  # operators raise built-in errors too
        mx.nd.waitall()


def _reduce(trainer: Any, parameters: list[Any], value: int) -> None:
    for parameter in parameters:
        for grad in parameter._grad:
            zero(grad)
        if value:
            parameter._grad[0].as_nd_ndarray()[:] = value
    passed_over = {p: p._grad_req for p in set(trainer._params) - set(parameters)}
    try:
        for parameter in passed_over:
            parameter._grad_req = "null"
        trainer._allreduce_grads()
    finally:
        for parameter, request in passed_over.items():
            parameter._grad_req = request


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and its like, whose exception would break off a talk between its rounds."""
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
