"""Shows a progress bar."""

from __future__ import annotations

import logging
import numbers
import sys
import time
from typing import TYPE_CHECKING, Any

from .._checks import check_number
from .._run.state import run_of
from ..events import BatchEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class _AboveBar:
    """A stream whose lines take the bar down first, and put it back afterwards."""

    def __init__(self, stream: Any, bar: Any) -> None:
        self._stream, self._bar = stream, bar

    def write(self, text: str) -> None:
        self._bar.clear()
        self._stream.write(text)
        self._stream.flush()
        self._bar.refresh()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class ProgressHandler(TrainBegin, BatchEnd):
    """Show the batches done, their rate, the time left and the training metrics.

    A terminal or a notebook gets a bar. A file or a pipe gets plain lines. Reading the metrics
    waits for them, so it happens once in `interval` seconds: by default 0.5, or 30 for lines.
    `file` is standard error by default.
    """

    def __init__(
        self, interval: float | None = None, file: Any = None, priority: float = 1000
    ) -> None:
        self.interval = interval if interval is None else check_number("interval", interval)
        self.file, self.priority = file, priority
        self._bar: Any = None

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        run, self._bar = run_of(estimator), None
        if run.crew.first:
            run.at("started", lambda: self._open(estimator))

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None and time.monotonic() - self._shown >= self._interval:
            self._show(estimator)

    def _open(self, estimator: Estimator) -> None:
        import tqdm.auto

        run, self._stream = run_of(estimator), self.file or sys.stderr
        in_notebook = self.file is None and "ipykernel" in sys.modules
        self._live = in_notebook or getattr(self._stream, "isatty", bool)()
        self._interval = (0.5 if self._live else 30) if self.interval is None else self.interval
        self._shown = self._opened = time.monotonic()
        self._initial, length = run.position.batch, run.feed.length()
        self._total = None
        if estimator.max_epoch and length:
            self._total = self._initial - run.position.batch_in_epoch + estimator.max_epoch * length
        elif not estimator.max_epoch:
            self._total = self._initial + (estimator.max_batch or 0)
        self._bar = tqdm.auto.tqdm(
            total=self._total,
            initial=self._initial,
            unit="batch",
            file=self.file,
            disable=not self._live,
            dynamic_ncols=not in_notebook,
            mininterval=0,
            miniters=0,
        )
        run.cleanup.callback(self._bar.close)
        run.at("finishing", lambda: self._finish(estimator))
        for handler in estimator.logger.handlers if self._live and not in_notebook else ():
            stream = getattr(handler, "stream", None)
            if isinstance(handler, logging.StreamHandler) and getattr(stream, "isatty", bool)():
                handler.setStream(_AboveBar(stream, self._bar))
                run.cleanup.callback(handler.setStream, stream)

    def _show(self, estimator: Estimator) -> None:
        run = run_of(estimator)
        readings = {name.removeprefix("training "): x for name, x in run.tracker.values().items()}
        loss = readings.pop("loss", None)
        others = {name: x for name, x in readings.items() if x != loss}  # the same by another name
        shown = {"loss": loss, **others}.items()
        metrics = ", ".join(f"{name}={x:.4g}" for name, x in shown if isinstance(x, numbers.Real))
        self._shown, title = time.monotonic(), f"Epoch {run.epoch}"
        if self._live:
            self._bar.set_description(title, refresh=False)
            self._bar.set_postfix_str(metrics, refresh=False)
            self._bar.update(run.position.batch - self._bar.n)
            return
        line = self._bar.format_meter(
            *(run.position.batch, self._total, self._shown - self._opened),
            **{"ncols": 0, "prefix": title, "unit": "batch", "postfix": metrics},
            initial=self._initial,
        )
        print(line, file=self._stream, flush=True)

    def _finish(self, estimator: Estimator) -> None:
        self._show(estimator)
        self._bar.close()
