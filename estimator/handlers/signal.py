"""Pauses a run when the process is asked to end."""

from __future__ import annotations

import signal
import threading
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._run.state import FetchAbandoned, RunState, run_of
from ..events import BatchEnd, EpochEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class SignalHandler(TrainBegin, BatchEnd, EpochEnd):
    """On SIGTERM or Ctrl-C, finish the batch, let any `CheckpointHandler` save, and stop.

    `signals` are numbers or names. The old handlers are back as soon as one arrives, so a second
    acts at once.
    """

    def __init__(self, signals: Iterable[int | str] = ("SIGTERM", "SIGINT")) -> None:
        given = [signals] if isinstance(signals, (int, str)) else signals
        self.signals = [_name_of(each) for each in given]
        self._run = RunState()
        self._previous: dict[signal.Signals, Any] = {}

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        run = self._run = run_of(estimator)
        run.signal = None
        if threading.current_thread() is not threading.main_thread():
            warnings.warn(
                "SignalHandler has no effect outside the main thread. Call fit there.", stacklevel=2
            )
            return
        run.unscheduled_saves = run.catches_signals = True
        run.cleanup.callback(self._put_back)
        for name in self.signals:
            number = signal.Signals[name]
            self._previous.setdefault(number, signal.signal(number, self._receive))

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        if self._run.signal:
            estimator.stop(f"received {self._run.signal}", resumable=True)

    epoch_end = batch_end

    def _receive(self, number: int, frame: Any) -> None:
        self._run.signal = signal.Signals(number).name
        self._put_back()
        if self._run.fetching:
            raise FetchAbandoned

    def _put_back(self) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _name_of(given: int | str) -> str:
    try:
        name = (signal.Signals[given] if isinstance(given, str) else signal.Signals(given)).name
    except (KeyError, ValueError):
        name = None
    if name is None or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"{given!r} is not a signal that can be caught. Use 'SIGTERM', say.")
    return name
