"""Ends a run on the mean of its best checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._checkpoints.manifest import PARAMS
from .._checkpoints.model import computing_values, weights_beside_file
from .._checkpoints.store import Store
from .._io import params_file
from .._mxnet.parameters import structural_names, trainers_of
from .._mxnet.values import put_weights
from .._run import Hooks, Run, run_of
from ..events import TrainEnd
from .checkpoint import CheckpointHandler
from .weight_averaging import WeightAveragingHandler

if TYPE_CHECKING:
    from ..estimator import Estimator


class CheckpointAveragingHandler(TrainEnd, Hooks):
    """End a run with the mean of its best checkpoints' weights in the net.

    The checkpoints are those that `CheckpointHandler(keep_best=k)` has kept. The mean is not saved
    to a file, and a paused run keeps its trained weights.

    Args:
        checkpoints: A `CheckpointHandler` with a `monitor` and `keep_best`. Pass it to `fit` too.
        weighting: "equal", or "softmax" to weight each checkpoint by the softmax of its monitored
            value, so that the better ones count for more.
        priority: Its place among the handlers, of which the lowest runs first. By default, your
            own handlers see the mean in their `train_end`.

    Raises:
        ValueError: If `checkpoints` has no `keep_best`, or `weighting` is unknown. From `fit`, if
            `checkpoints` is not among the handlers, or a `WeightAveragingHandler` is.

    Example:
        >>> import estimator
        >>> from estimator.handlers import CheckpointAveragingHandler, CheckpointHandler
        >>> from mxnet import gluon, nd
        >>> net = gluon.nn.Dense(1, in_units=1, use_bias=False)
        >>> net.initialize("zeros")
        >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
        >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
        >>> est.logger.disabled = True
        >>> saver = CheckpointHandler("run", monitor="validation loss", keep_best=2)
        >>> handlers = [saver, CheckpointAveragingHandler(saver)]
        >>> data = nd.ones((4, 1)), nd.ones((4, 1))
        >>> history = est.fit(data, data, epochs=3, event_handlers=handlers, batch_size=4)
        >>> net.weight.data().asnumpy().item()  # the epochs ended on 0.5, 0.75 and 0.875
        0.8125
    """

    def __init__(
        self, checkpoints: CheckpointHandler, weighting: str = "equal", priority: float = -400
    ) -> None:
        if not (isinstance(checkpoints, CheckpointHandler) and checkpoints.keep_best):
            raise ValueError(
                "checkpoints must be a CheckpointHandler with a monitor and keep_best."
            )
        if weighting not in ("equal", "softmax"):
            raise ValueError(f"weighting is {weighting!r}, but must be 'equal' or 'softmax'.")
        self.checkpoints, self.weighting, self.priority = checkpoints, weighting, priority

    def _run_setup(self, estimator: Estimator, run: Run) -> None:
        if self.checkpoints not in run.handlers:
            raise ValueError("Pass the CheckpointHandler to fit too, or it will save nothing.")
        if any(isinstance(each, WeightAveragingHandler) for each in run.handlers):
            raise ValueError(
                "Checkpoints are ranked by the running average here, but hold the trained weights. "
                "Use WeightAveragingHandler or CheckpointAveragingHandler, and not both."
            )

    def train_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        run = run_of(estimator)
        if run.paused:
            return
        workers = run.workers.with_role("checkpoints")
        means = workers.broadcast(self._means(estimator) if workers.is_first else None)
        parameters = structural_names(estimator.net)
        weights = {parameters[name]: [params_file.as_mxnet(x)] for name, x in means.items()}
        put_weights(trainers_of(estimator), weights)

    def _means(self, estimator: Estimator) -> dict[str, np.ndarray]:
        """The weighted mean of each floating-point parameter, summed in float64."""
        best = self.checkpoints.best_checkpoints
        store = Store(self.checkpoints.model_dir, self.checkpoints.model_prefix)
        values = np.array(list(best.values()))
        shares = np.ones(len(values))
        if self.weighting == "softmax":
            # The first value is the best, so the distance from it serves for either mode. Equal
            # values are set to 0 apart, because two infinities would give NaN.
            shares = np.exp(-np.where(values == values[:1], 0, np.abs(values - values[:1])))
        means: dict[str, np.ndarray] = {}
        for name, share in zip(best, shares / shares.sum()):
            checkpoint = store.open(name)
            path = checkpoint.files[PARAMS]
            stored = weights_beside_file(checkpoint, computing_values(estimator))
            for key, array in params_file.load(path, params_file.contents(path)).items():
                copies = stored.get(key) or [array.asnumpy()]
                means[key] = means.get(key, 0) + share * np.mean(copies, axis=0, dtype=np.float64)
        parameters = structural_names(estimator.net)
        kinds = {key: np.dtype(parameters[key].dtype) for key in means}
        return {key: x.astype(kinds[key]) for key, x in means.items() if kinds[key].kind == "f"}
