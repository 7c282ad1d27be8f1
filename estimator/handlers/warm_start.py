"""Starts a run from existing weights."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .. import weights
from .._checks import check_flags
from .._mxnet import Block
from .._run import Hooks, Run
from ..events import TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class WarmStartHandler(TrainBegin, Hooks):
    """Load weights from a file or another net before training, unless a checkpoint was resumed.

    So one script can start from pretrained weights the first time, and resume after that. On
    several machines only the first worker reads the source, and sends its weights to the others.

    Args:
        source: The path of a file that `estimator.weights.load` can read, or a `gluon.Block`.
        skip: Whether to load what fits and leave the rest, as for a net with a new head.
        match: Whether to pair the weights by "name" or by "order", as in `estimator.weights.load`.
        layout: "mxnet", "torch" or "tensorflow", for the library that the file is from.

    Attributes:
        report: The `estimator.weights.Report` of the last run's load, or None if it loaded nothing.

    Raises:
        ValueError: If an argument is invalid. `fit` raises what `estimator.weights.load` does.

    Example:
        >>> import estimator
        >>> from estimator.handlers import WarmStartHandler
        >>> from mxnet import gluon, nd
        >>> pretrained = gluon.nn.Dense(1, in_units=1, use_bias=False)
        >>> pretrained.initialize("ones")
        >>> net = gluon.nn.Dense(1, in_units=1)
        >>> net.initialize("zeros")
        >>> trainer = gluon.Trainer(net.collect_params(), "sgd")
        >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
        >>> est.logger.disabled = True
        >>> start = WarmStartHandler(pretrained, skip=True)
        >>> data = nd.ones((8, 1)), nd.ones((8, 1))
        >>> history = est.fit(data, epochs=1, event_handlers=[start], batch_size=4)
        >>> start.report.loaded, start.report.missing
        (['weight'], ['bias'])
    """

    def __init__(
        self,
        source: Block | str | os.PathLike[str],
        *,
        skip: bool = False,
        match: str | None = None,
        layout: str = "mxnet",
    ) -> None:
        if not (isinstance(source, (str, os.PathLike)) or hasattr(source, "collect_params")):
            raise ValueError(f"source is {source!r}, but must be a gluon.Block or a file's path.")
        check_flags(skip=skip)
        weights._check_options(match, layout)
        self.source, self.skip, self.match, self.layout = source, skip, match, layout
        self.report: weights.Report | None = None

    def _run_setup(self, estimator: Estimator, run: Run) -> None:
        self._subscribe(estimator, run, WarmStartHandler)

    def _run_started(self, estimator: Estimator, run: Run) -> None:
        self.report = None
        # The other workers are sent the first one's weights before the first step.
        if run.resumed or not run.workers.is_first:
            return
        if hasattr(self.source, "collect_params"):
            self.report = weights._copy(estimator.net, self.source, self.match, self.skip)
        else:
            self.report = weights.load(
                estimator.net, self.source, match=self.match, skip=self.skip, layout=self.layout
            )
        left = [*self.report.missing, *self.report.mismatched]
        estimator.logger.info(
            "WarmStartHandler: loaded %d parameters%s",
            len(self.report.loaded),
            f", and not {', '.join(left)}" if left else "",
        )
