"""Metrics that compare real values."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from .._metrics import Kernel
from .._mxnet import Array, Metric, namesake
from ._base import COUNTS, Compiled, Names, Setting, Total, added, one_of
from ._moments import merged_moments, merged_spread
from ._plan import Plan, Shape, along_axis, elementwise, mismatch, same_layout
from ._pooled import Pooled


class _Error(Compiled):
    average = Setting("macro")
    _power: ClassVar[int] = 2
    _rooted: ClassVar[bool] = False

    def _take_average(self, average: str) -> None:
        self._configure(average=one_of("average", average, ("macro", "micro")))

    def _align(self, label: Array, pred: Array) -> tuple[Any, Any]:
        """Broadcast as MXNet does, where one side has one value for several of the other."""
        if same_layout(label.shape, pred.shape):
            return label, pred
        sides = [x.reshape((-1, 1)) if x.ndim <= 1 else x for x in (label, pred)]
        try:
            shape = np.broadcast(*(np.broadcast_to(0, x.shape) for x in sides)).shape
        except ValueError:
            return label, pred
        if math.prod(shape) > max(label.size, pred.size):  # every label against every prediction
            return label, pred
        label, pred = (x.reshape((1,) * (len(shape) - x.ndim) + x.shape) for x in sides)
        if label.shape == shape:
            return label, pred.broadcast_to(shape)
        return label.broadcast_to(shape), pred

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        return elementwise(Kernel.ERRORS, label, pred)._replace(power=self._power)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        total, values, means, roots, pairs = added(partials)
        if self.average == "micro":
            self._add(total, values)
        else:
            self._add(roots if self._rooted else means, pairs)


class MAE(_Error, namesake("MAE")):  # type: ignore[misc]
    """Mean absolute error. `average="macro"` is a mean over batches; "micro" pools samples."""

    higher_is_better = False
    _power = 1

    def __init__(
        self,
        name: str = "mae",
        output_names: Names = None,
        label_names: Names = None,
        *,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names)
        self._take_average(average)


class MSE(_Error, namesake("MSE")):  # type: ignore[misc]
    """Mean squared error. `average="macro"` is a mean over batches; "micro" pools samples."""

    higher_is_better = False

    def __init__(
        self,
        name: str = "mse",
        output_names: Names = None,
        label_names: Names = None,
        *,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names)
        self._take_average(average)


class RMSE(_Error, namesake("RMSE")):  # type: ignore[misc]
    """Root mean squared error. `average="macro"` is a mean over batches; "micro" pools samples."""

    higher_is_better = False
    _rooted = True

    def __init__(
        self,
        name: str = "rmse",
        output_names: Names = None,
        label_names: Names = None,
        *,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names)
        self._take_average(average)

    def get(self) -> tuple[str, float]:
        return self._finished(*super().get())

    def get_global(self) -> tuple[str, float]:
        return self._finished(*super().get_global())

    def _finished(self, name: str, mean: float) -> tuple[str, float]:
        return name, math.sqrt(mean) if self.average == "micro" else mean


class PearsonCorrelation(Compiled, namesake("PearsonCorrelation")):  # type: ignore[misc]
    """Linear correlation. `average="macro"` is a mean over batches; "micro" pools samples."""

    higher_is_better = True
    average = Setting("macro")
    # MXNet's names for the pooled moments, in the order of `merged_moments`.
    _MOMENTS = ("_label_nums", "_mean_l", "_mean_p", "_sse_l", "_sse_p", "_conv")
    _label_nums, _mean_l, _mean_p, _sse_l, _sse_p, _conv, _pred_nums = (Total() for _ in range(7))

    @property
    def _state(self) -> tuple[str, ...]:  # type: ignore[override]
        pooled = (*self._MOMENTS, "_pred_nums")
        return COUNTS + (() if self.average == "macro" else pooled)

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        return elementwise(Kernel.CORRELATION, label, pred)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        for total, pairs, *moments in partials:
            if self.average == "macro":
                self._add(total, pairs)
            else:
                self._add(0.0, pairs)
                self._pool(moments)

    def _merge(self, other: Metric) -> None:
        for name in COUNTS:
            self._write(name, self._read(name) + other._read(name))
        if self.average != "macro":
            self._pool([other._read(name) for name in self._MOMENTS])

    def _pool(self, moments: list[Any]) -> None:
        if moments[0]:
            count, *rest = merged_moments([self._read(name) for name in self._MOMENTS], moments)
            self.__dict__.update(zip(self._MOMENTS, (int(count), *rest)), _pred_nums=int(count))


class R2(Pooled):
    """The share of the labels' variance that is explained, averaged over the last axis' outputs."""

    higher_is_better = True
    _outputs = 0

    def __init__(
        self, name: str = "r2", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def reset(self) -> None:
        super().reset()
        self._outputs = 0
        self._accumulator.forget_plans()

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        values = elementwise(Kernel.RESIDUALS, label, pred).outer
        outputs = pred[-1] if min(len(label), len(pred)) > 1 else 1
        if self._outputs not in (0, outputs):
            raise mismatch(label, pred, f"Earlier batches had {self._outputs} outputs a sample.")
        self._outputs = outputs
        return Plan(Kernel.RESIDUALS, values // outputs, outputs)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        for sums in partials:
            self._include(sums, sums)

    def _joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if not (first.size and second.size):
            return first if first.size else second
        if first.size != second.size:
            raise ValueError(
                f"Metric {self.name!r} has counted {first.size // 4} outputs a sample, and cannot "
                f"add {second.size // 4}. Use one R2 for each number of outputs."
            )
        a, b = list(first.reshape(-1, 4).T), list(second.reshape(-1, 4).T)
        return np.stack([*merged_spread(a, b), a[3] + b[3]], axis=1).ravel()

    def _samples(self, sums: np.ndarray) -> float:
        return sums[:1].sum()

    def _value(self, sums: np.ndarray) -> float:
        count, _, spread, error = sums.reshape(-1, 4).T
        if count[0] < 2:
            return math.nan
        # Constant labels score 1 if they are met exactly and 0 if not, as in scikit-learn.
        unexplained = np.divide(error, spread, out=np.sign(error), where=spread != 0)
        return float(1 - unexplained.mean())


class MeanCosineSimilarity(Compiled):
    """The mean cosine between the label's and the prediction's vectors along `axis`."""

    higher_is_better = True
    eps = Setting(1e-12)
    axis = Setting(-1)

    def __init__(
        self,
        name: str = "cos_sim",
        output_names: Names = None,
        label_names: Names = None,
        eps: float = 1e-12,
        *,
        axis: int = -1,
    ) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self._configure(eps=eps, axis=axis)

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        elementwise(Kernel.COSINE, label, pred)
        return along_axis(Kernel.COSINE, pred, self.axis)._replace(least=self.eps)


class MeanPairwiseDistance(Compiled):
    """The mean `p`-norm of the difference between each sample's label and prediction."""

    higher_is_better = False
    p = Setting(2)

    def __init__(
        self, name: str = "mpd", output_names: Names = None, label_names: Names = None, p: float = 2
    ) -> None:
        if not 0 < p < math.inf:
            raise ValueError(f"p is {p!r}, but must be finite and above 0.")
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self._configure(p=p)

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        values, samples = elementwise(Kernel.DISTANCE, label, pred).outer, math.prod(pred[:1])
        return Plan(Kernel.DISTANCE, samples, values // samples, power=self.p)
