"""The area under the ROC curve, in fixed memory."""

from __future__ import annotations

from math import prod

import numpy as np

from .._metrics import Kernel
from ._base import Names, Setting
from ._labels import ReadsLabels
from ._plan import Plan, Shape, check_single_label, mismatch, one_per_label, scores
from ._pooled import Pooled

_LARGE_ERROR = 0.01


class AUC(ReadsLabels, Pooled):
    """The chance that a positive sample outscores a negative one, from a histogram of scores.

    It reads one score a sample, or two along `axis`. The `bins` are even in logit from -16 to 16,
    and pairs that share a bin count as ties; `error_bound` says how much that can matter.
    """

    higher_is_better = True
    bins = Setting(8192)
    from_logits = Setting(False)
    axis = Setting(1)
    _valid_labels = "Labels must be 0 or 1."
    _valid_predictions = "Give probabilities from 0 to 1, or logits with from_logits=True."

    def __init__(
        self,
        name: str = "auc",
        output_names: Names = None,
        label_names: Names = None,
        *,
        bins: int = 8192,
        from_logits: bool = False,
        axis: int = 1,
        ignore_label: float | None = None,
    ) -> None:
        if not (2 <= bins <= 1 << 24 and bins == int(bins)):
            raise ValueError(f"bins is {bins!r}, but must be a whole number from 2 to 2**24.")
        super().__init__(
            name, output_names, label_names, bins=int(bins), from_logits=from_logits, axis=axis
        )
        self._configure(ignore_label=ignore_label)

    @property
    def error_bound(self) -> float:
        """The exact area lies within this of the value that `get` returns."""
        return self._error_bound(self._sums)

    def _error_bound(self, sums: np.ndarray) -> float:
        negatives, positives = sums.reshape(-1, 2).T
        return self._share_of_pairs(positives @ negatives / 2, sums)

    def _plan(self, label: Shape, pred: Shape) -> Plan:
        if one_per_label(label, pred):
            check_single_label(label, pred)
            plan = Plan(Kernel.HISTOGRAM, prod(pred))
        else:
            plan = scores(Kernel.HISTOGRAM, label, pred, self.axis)
        if plan.classes > 2:
            raise mismatch(label, pred, "AUC is for two classes: give one or two scores a sample.")
        return plan._replace(limit=self.bins, logits=self.from_logits)

    def _value(self, sums: np.ndarray) -> float:
        if (bound := self._error_bound(sums)) > _LARGE_ERROR:
            self._warn_once(
                f"may be off by {bound:.2g}, as so many scores share a bin and count as ties. "
                "Give it more bins; or, if its logits lie beyond -16 to 16, scale them down."
            )
        negatives, positives = sums.reshape(-1, 2).T
        return self._share_of_pairs(positives @ (np.cumsum(negatives) - negatives / 2), sums)

    @staticmethod
    def _share_of_pairs(count: float, sums: np.ndarray) -> float:
        pairs = sums[0::2].sum() * sums[1::2].sum()
        return float(count / pairs) if pairs else float("nan")
