"""The base of metrics that read class labels, one of which may stand for padding."""

from __future__ import annotations

from numbers import Real
from typing import Any

from .._metrics import Fault, Rule
from ._base import Compiled, Setting
from ._device import Partial
from ._plan import Plan, Shape


class _OneLabel(Setting):
    def __set__(self, metric: Compiled, value: Any) -> None:
        if not (value is None or isinstance(value, Real)):
            raise ValueError(
                f"ignore_label is {value!r}, but must be one number, or None. "
                "Give the same label to everything that is to be left out."
            )
        super().__set__(metric, value)


class ReadsLabels(Compiled):
    ignore_label = _OneLabel()

    def _full_plan(self, label: Shape, pred: Shape) -> Plan:
        plan = super()._full_plan(label, pred)
        if self.ignore_label is None:
            return plan
        if plan.label_rule == Rule.ARGMAX and self.ignore_label not in range(plan.classes):
            raise ValueError(
                f"ignore_label is {self.ignore_label!r}, but a one-hot label can name only one of "
                f"its {plan.classes} classes. Give class indices as labels, with sparse_label=True."
            )
        return plan._replace(has_ignore=True, ignore=float(self.ignore_label))

    def _error(self, partial: Partial) -> Exception:
        error = super()._error(partial)
        if partial.fault != Fault.BAD_LABEL:
            return error
        now = "" if self.ignore_label is None else f", which is {self.ignore_label!r} now"
        return ValueError(f"{error} To skip padding, set ignore_label{now}.")
