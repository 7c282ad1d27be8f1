"""The base of metrics that can read a label of 0 or 1 for every class of a sample."""

from __future__ import annotations

import numpy as np

from .._metrics import Kernel, added_in_turn
from ._base import Setting, columns
from ._labels import ReadsLabels
from ._plan import Plan, Shape, along_axis, mismatch, same_layout
from ._pooled import Pooled


class MultiLabel(ReadsLabels, Pooled):
    multilabel = Setting(False)
    average = Setting("macro")
    axis = Setting(1)
    _sample_sums = 2  # how many its kernel for average="samples" keeps

    @property
    def _by_sample(self) -> bool:
        return self.average == "samples"

    def _check_settings(self) -> None:
        if self._by_sample and not self.multilabel:
            raise ValueError(
                "average is 'samples', but must be another where each sample has one label. "
                "For several, pass multilabel=True."
            )

    def _columns(self, kernel: Kernel, label: Shape, pred: Shape) -> Plan:
        if not same_layout(label, pred):
            raise mismatch(
                label, pred, "With multilabel=True, give a label of 0 or 1 for each score."
            )
        return along_axis(kernel, pred, self.axis)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        if not self._by_sample:
            super()._fold(partials, updates)
            return
        added = columns(partials, self._sample_sums)  # fractions, so one update after another
        for name in self._state:
            sums = self._joined(getattr(self, name), np.zeros(len(added))).tolist()
            setattr(self, name, np.array(list(map(added_in_turn, sums, added))))
        self._recount()
