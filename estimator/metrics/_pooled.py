"""The base of metrics whose value comes from one array of sums, pooled over all samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._mxnet import Metric
from ._base import Compiled, Names, Setting, Total, added
from ._tables import padded_sum


class LayoutSetting(Setting):
    """A setting that may decide what the sums stand for, and so cannot always change under them."""

    def __set__(self, metric: Compiled, value: Any) -> None:
        before, layout = self.__get__(metric), metric._layout
        super().__set__(metric, value)
        if metric._layout != layout and metric.global_num_inst:
            super().__set__(metric, before)
            raise ValueError(
                f"Metric {metric.name!r} holds counts that do not serve {self.name}={value!r}. "
                "Reset it first."
            )


class Pooled(Compiled):
    _sums = Total()
    _global_sums = Total()
    _state = ("_sums", "_global_sums")

    def __init__(self, name: str, output_names: Names, label_names: Names, **settings: Any) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self._configure(**settings)

    def reset(self) -> None:
        super().reset()
        self._sums, self._global_sums = np.zeros(0), np.zeros(0)

    def reset_local(self) -> None:
        super().reset_local()
        self._sums = np.zeros(0)

    def get(self) -> tuple[str, Any]:
        return self.name, self._value(self._sums) if self.num_inst else float("nan")

    def get_global(self) -> tuple[str, Any]:
        return self.name, self._value(self._global_sums) if self.global_num_inst else float("nan")

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._recount()

    def _value(self, sums: np.ndarray) -> Any:
        raise NotImplementedError

    def _samples(self, sums: np.ndarray) -> float:
        return sums.sum()

    def _joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return padded_sum(first, second)

    def _fold(self, partials: list[np.ndarray], updates: int) -> None:
        sums = added(partials)
        self._include(sums, sums)

    def _merge(self, other: Metric) -> None:
        self._include(other._sums, other._global_sums)

    def _include(self, sums: np.ndarray, global_sums: np.ndarray) -> None:
        self._sums = self._joined(self._sums, sums)
        self._global_sums = self._joined(self._global_sums, global_sums)
        self._recount()

    def _recount(self) -> None:
        self.num_inst = int(self._samples(self._sums))
        self.global_num_inst = int(self._samples(self._global_sums))
