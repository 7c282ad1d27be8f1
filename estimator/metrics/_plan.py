"""Checks the shapes of a label and a prediction, and says how a kernel is to read them."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from .._metrics import Kernel, Rule

Shape = tuple[int, ...]

# Without a stated number of classes, class indices must stay below these.
MAX_CLASSES = {Kernel.CLASS_COUNTS: 1 << 24, Kernel.CONFUSION: 1 << 14}
# These read a label for each prediction, and the others one for each row.
_PAIRED = (Kernel.RESIDUALS, Kernel.COSINE, Kernel.DISTANCE)


class Plan(NamedTuple):
    """One kernel, and how to apply it. Predictions are read as (outer, classes, inner)."""

    kernel: Kernel
    outer: int
    classes: int = 1
    inner: int = 1
    label_rule: Rule = Rule.INDEX
    pred_rule: Rule = Rule.INDEX
    limit: int = 0  # class indices lie below this; for a histogram, the number of bins
    number: float = 0.0  # k, a threshold, an epsilon or a power
    least: float = float("-inf")  # a floor under a probability or a norm
    ignore: float = 0.0
    has_ignore: bool = False
    logits: bool = False
    truncate: bool = False  # a fractional class index is rounded towards zero, and is no error
    per_update: bool = False  # each update's sums are kept apart

    @property
    def rows(self) -> int:
        return self.outer * self.inner

    @property
    def label_count(self) -> int:
        paired = self.label_rule == Rule.ARGMAX or self.kernel in _PAIRED
        return self.rows * (self.classes if paired else 1)

    @property
    def is_open_ended(self) -> bool:
        """Whether the sums grow with the class indices seen, which only the host can follow."""
        return self.pred_rule == Rule.INDEX and self.limit == MAX_CLASSES.get(self.kernel)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def same_layout(label: Shape, pred: Shape) -> bool:
    """Whether the shapes differ by axes of length one at most."""
    return _squeezed(label) == _squeezed(pred)


def mismatch(label: Shape, pred: Shape, remedy: str) -> ValueError:
    return ValueError(
        f"Shape of labels {label} does not match shape of predictions {pred}. {remedy}"
    )


def elementwise(kernel: Kernel, label: Shape, pred: Shape) -> Plan:
    if not same_layout(label, pred):
        raise mismatch(label, pred, "Give one prediction for each label.")
    return Plan(kernel, prod(pred))


def along_axis(kernel: Kernel, pred: Shape, axis: int | None) -> Plan:
    if axis is None:
        return Plan(kernel, 1, prod(pred), pred_rule=Rule.ARGMAX)
    if not -len(pred) <= axis < len(pred):
        raise ValueError(
            f"Predictions of shape {pred} have no axis {axis}. "
            "Give a score for each class, along the metric's `axis`."
        )
    axis %= len(pred)
    outer, inner = prod(pred[:axis]), prod(pred[axis + 1 :])
    return Plan(kernel, outer, pred[axis], inner, pred_rule=Rule.ARGMAX)


def scores(kernel: Kernel, label: Shape, pred: Shape, axis: int | None) -> Plan:
    """A class index for each row of scores."""
    if len(pred) == 1 and axis == 1:
        raise mismatch(label, pred, "Give a row of scores, one for each class, for each label.")
    plan = along_axis(kernel, pred, axis)
    if plan.rows != prod(label):
        raise mismatch(
            label,
            pred,
            f"With classes along axis {axis}, there must be {plan.rows} class indices as labels.",
        )
    return plan


def one_per_label(label: Shape, pred: Shape) -> bool:
    return prod(label) == prod(pred)


def check_single_label(label: Shape, pred: Shape) -> None:
    if label == pred and len(pred) == 2 and pred[1] > 1:
        raise ValueError(
            f"Labels and predictions both have the shape {pred}, as one-hot or multi-label data "
            "has. Give class indices as labels, or flatten both to pool all their columns."
        )
