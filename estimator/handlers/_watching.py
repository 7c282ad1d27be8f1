"""What the handlers that watch a metric share."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._monitor import Monitor


class Watching:
    """Keeps MXNet's `monitor` and `monitor_op` attributes, which scripts read and set."""

    monitor: Any
    monitor_op: Any
    _monitor: Monitor

    def _watch(self, monitor: Any, mode: str) -> None:
        self.monitor, self._mode = monitor, mode
        self._monitor = Monitor(monitor, mode)
        self.monitor_op = self._taken_op = np.less if self._monitor.minimises else np.greater

    def _bind(self, estimator: Any) -> None:
        if self.monitor_op is not self._taken_op:
            self._watch(self.monitor, "min" if self.monitor_op is np.less else "max")
        elif self.monitor is not self._monitor.target:
            self._watch(self.monitor, self._mode)
        self._monitor.bind(estimator)
        self.monitor_op = self._taken_op = np.less if self._monitor.minimises else np.greater
