"""Writes the history as TensorBoard's event files."""

from __future__ import annotations

import numbers
import os
from typing import TYPE_CHECKING, Any

from .._checks import check_path
from .._extras import require
from .._run import Hooks, Run, run_of
from ..events import BatchEnd, EpochEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class TensorBoardHandler(TrainBegin, BatchEnd, EpochEnd, Hooks):
    """Write each number of the history to `log_dir`, with the batches trained as its step.

    "validation accuracy" gets the tag "validation/accuracy". After a resume, TensorBoard drops
    what the broken run wrote beyond its checkpoint.
    """

    def __init__(self, log_dir: str | os.PathLike[str], priority: float = 1000) -> None:
        require("tensorboardX", "TensorBoardHandler")
        self.log_dir, self.priority = check_path("log_dir", log_dir), priority
        self._writer: Any = None

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._enrol(estimator, run_of(estimator), TensorBoardHandler)

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._write_new(run_of(estimator))

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        if self._writer is not None:
            self._write_new(run_of(estimator))
            self._writer.flush()

    def _run_started(self, estimator: Estimator, run: Run) -> None:
        if not run.workers.is_first:
            return
        folder = os.path.abspath(self.log_dir)  # or a prefix such as s3: would name a service
        os.makedirs(folder, exist_ok=True)
        step = run.position.batch if run.resumed else 0
        # The suffix keeps apart, and in order, the files of runs that start within a second.
        suffix = f".{len(os.listdir(folder)):06d}"
        library = require("tensorboardX", "TensorBoardHandler")
        self._writer = library.SummaryWriter(folder, purge_step=step, filename_suffix=suffix)
        series = run.history.items()
        self._written = {name: sum(at < step for at in each.batches) for name, each in series}
        run.resources.callback(setattr, self, "_writer", None)
        run.resources.callback(self._writer.close)
        run.resources.callback(self._write_new, run)

    def _write_new(self, run: Run) -> None:
        for name, series in run.history.items() if self._writer is not None else ():
            for index in range(self._written.get(name, 0), len(series)):
                if isinstance(series[index], numbers.Real):
                    tag = name.replace(" ", "/", 1)
                    self._writer.add_scalar(tag, series[index], series.batches[index])
            self._written[name] = len(series)
