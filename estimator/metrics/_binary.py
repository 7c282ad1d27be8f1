"""MXNet's F1 and MCC, which score two classes from four counts."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from .._metrics import Kernel
from .._mxnet import Metric, mxnet_metric_class
from ._base import COUNTS, Names, Setting, Total, added
from ._labels import Labels, ReadsLabels
from ._plan import KernelPlan, Shape, scores

_COUNTS = ("true_negatives", "false_positives", "false_negatives", "true_positives")
# To MXNet all but "macro" mean one value over all samples. scikit-learn calls that "binary".
_AVERAGES = ("macro", "micro", "binary")


def _state_names(holder: str) -> tuple[str, ...]:
    counts = (f"{holder}.{scope}{name}" for scope in ("", "global_") for name in _COUNTS)
    return (*COUNTS, *counts)


class _Binary(ReadsLabels):
    """The base of F1 and MCC. A subclass's `_score` computes its value from the four counts."""

    axis = Setting(1)
    _shares_plans = True
    _holder: ClassVar[str]  # the attribute in which MXNet keeps the counts
    _valid_labels = "It only supports binary classification; for more classes, use Fbeta or PCC."

    @staticmethod
    def _score(tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        raise NotImplementedError

    @property
    def _averaging(self) -> Any:
        """`average`, which MXNet keeps under another name in each class."""
        raise NotImplementedError

    @property
    def _by_batch(self) -> bool:
        return bool(self._averaging == "macro")

    def _plan_key(self) -> Any:
        """One with an unknown `average` makes its own plan, and so gives its own warning."""
        return super()._plan_key() if self._averaging in _AVERAGES else None

    def _plan(self, label: Shape, pred: Shape) -> KernelPlan:
        plan = scores(Kernel.BINARY_COUNTS, label, pred, self.axis)
        if plan.classes == 1:
            self._warn_once(
                "was given one score a sample, so it predicts class 0 throughout. "
                "Use estimator.metrics.Fbeta, which takes a threshold."
            )
        if self._averaging not in _AVERAGES:
            self._warn_once(
                f"has average={self._averaging!r}, which counts as 'micro', as it does in MXNet: "
                "one value over all samples, and no average over classes. For scikit-learn's "
                "averages of F1, use estimator.metrics.Fbeta."
            )
        return plan._replace(per_update=self._by_batch)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        counts = added(partials).reshape(-1, 4)
        if self._by_batch:
            tn, fp, fn, tp = counts.T  # a batch that was left out scores 0, and is not counted
            self._add(self._score(tn, fp, fn, tp).tolist(), np.count_nonzero(tn + fp + fn + tp))
            return
        held = vars(getattr(self, self._holder))
        for name, count in zip(_COUNTS, counts[0]):
            held[name] += int(count)
            held["global_" + name] += int(count)
        self._rescore()

    def _merge(self, other: Metric) -> None:
        super()._merge(other)
        if not self._by_batch:
            self._rescore()

    def _rescore(self) -> None:
        """Set MXNet's counts from the four pooled ones, so that its `get` gives their score."""
        held = vars(getattr(self, self._holder))
        for scope in ("", "global_"):
            counts = [held[scope + name] for name in _COUNTS]
            self.__dict__[scope + "num_inst"] = sum(counts)
            self.__dict__[scope + "sum_metric"] = self._score(*map(float, counts)) * sum(counts)


class F1(_Binary, mxnet_metric_class("F1")):  # type: ignore[misc]
    """MXNet's F1 score, for two classes.

        f1 = 2 * TP / (2 * TP + FP + FN)

    TP, FP and FN count true positives, false positives and false negatives. Labels are 0 or 1, of
    shape (n,), and predictions are scores of shape (n, 2), of which the higher wins. Another pair
    of labels, such as -1 and 1, also works: the positive class is 1. For more classes, or one score
    a sample, use `Fbeta`.

    Args:
        name: The metric's name in the log and the history.
        output_names: Which of the net's outputs to read, if it has several: a list with its
            position or name, such as `[0]`.
        label_names: Which of the batch's labels to read, if it has several: a list with its
            position or key in the batch.
        average: "macro", as in MXNet, is the mean of each batch's own value, so it depends on the
            batch size. "micro" gives one value over all samples. Neither is an average over
            classes, for which there is `Fbeta`. Any other value counts as "micro", and all but
            "binary" draw a warning.
        axis: The axis of the predictions that holds the classes.
        ignore_label: A label that marks padding, or a list of them. Samples that have it are left
            out. It may be any number, or NaN.

    Example:
        >>> from estimator import metrics
        >>> from mxnet import nd
        >>> metric = metrics.F1(average="micro")
        >>> labels = nd.array([0, 1, 1, 1])
        >>> scores = nd.array([[0.9, 0.1], [0.2, 0.8], [0.4, 0.6], [0.7, 0.3]])
        >>> metric.update(labels, scores)
        >>> print(round(metric.get()[1], 2))
        0.8
    """

    higher_is_better = True
    average = Setting("macro")
    metrics = Total()
    _holder = "metrics"
    _state = _state_names(_holder)

    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
        *,
        axis: int = 1,
        ignore_label: Labels = None,
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._configure(axis=axis, ignore_label=ignore_label)

    @property
    def _averaging(self) -> Any:
        return self.average

    @staticmethod
    def _score(tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return 2 * tp / np.maximum(2 * tp + fp + fn, 1)


class MCC(_Binary, mxnet_metric_class("MCC")):  # type: ignore[misc]
    """The Matthews correlation coefficient, for two classes.

        mcc = (TP * TN - FP * FN) / sqrt((TP + FP) * (TP + FN) * (TN + FP) * (TN + FN))

    TP, TN, FP and FN count the true and false positives and negatives. The value is 0 if the
    divisor is. Labels are 0 or 1, of shape (n,), and predictions are scores of shape (n, 2), of
    which the higher wins. Another pair of labels, such as -1 and 1, also works: the positive class
    is 1. For more classes, use `PCC`.

    Args:
        name: The metric's name in the log and the history.
        output_names: Which of the net's outputs to read, if it has several: a list with its
            position or name, such as `[0]`.
        label_names: Which of the batch's labels to read, if it has several: a list with its
            position or key in the batch.
        average: "macro", as in MXNet, is the mean of each batch's own value, so it depends on the
            batch size. "micro" gives one value over all samples. Any other value counts as "micro",
            and all but "binary" draw a warning.
        axis: The axis of the predictions that holds the classes.
        ignore_label: A label that marks padding, or a list of them. Samples that have it are left
            out. It may be any number, or NaN.

    Example:
        >>> from estimator import metrics
        >>> from mxnet import nd
        >>> metric = metrics.MCC(average="micro")
        >>> labels = nd.array([0, 1, 1, 1])
        >>> scores = nd.array([[0.9, 0.1], [0.2, 0.8], [0.4, 0.6], [0.7, 0.3]])
        >>> metric.update(labels, scores)
        >>> print(round(metric.get()[1], 2))
        0.58
    """

    higher_is_better = True
    _average = Setting("macro")
    _metrics = Total()
    _holder = "_metrics"
    _state = _state_names(_holder)

    def __init__(
        self,
        name: str = "mcc",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
        *,
        axis: int = 1,
        ignore_label: Labels = None,
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._configure(axis=axis, ignore_label=ignore_label)

    @property
    def _averaging(self) -> Any:
        return self._average

    @staticmethod
    def _score(tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        margins = (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)
        return (tp * tn - fp * fn) / np.sqrt(np.maximum(margins, 1))
