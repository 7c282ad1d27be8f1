"""What a run measured, and when."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np


class Series(list):
    """The values of one name. `epochs` and `batches` say when each of them was measured."""

    def __init__(
        self, values: Iterable[Any] = (), epochs: Iterable[int] = (), batches: Iterable[int] = ()
    ) -> None:
        super().__init__(values)
        self.epochs = list(epochs)
        self.batches = list(batches)


def no_such_name(name: str, known: Iterable[str]) -> str:
    *others, last = [repr(each) for each in known] or ["nothing yet"]
    tracked = f"{', '.join(others)} and {last}" if others else last
    return f"No metric is named {name!r}. This estimator tracks {tracked}."


class History(Mapping[str, Series]):
    """Maps a name, such as "validation accuracy", to a list with a value for each measurement.

    Each list also has `epochs`, numbered from 0 as in the log, and `batches`, the number of
    batches trained by then. `stop_reason` says why the run ended.
    """

    def __init__(self) -> None:
        self._series: dict[str, Series] = {}
        self.stop_reason: str | None = None

    def __getitem__(self, name: str) -> Series:
        if name not in self._series:
            raise KeyError(no_such_name(name, self))
        return self._series[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        return f"History({self._series}, stop_reason={self.stop_reason!r})"

    def _declare(self, name: str) -> Series:
        return self._series.setdefault(name, Series())

    def _record(self, name: str, value: Any, epoch: int, batch: int) -> None:
        series = self._declare(name)
        series.append(plain(value))
        series.epochs.append(epoch)
        series.batches.append(batch)

    def _as_dict(self) -> dict[str, dict[str, list[Any]]]:
        return {
            name: {"values": list(each), "epochs": each.epochs[:], "batches": each.batches[:]}
            for name, each in self.items()
        }

    def _load(self, series: Mapping[str, Mapping[str, list[Any]]]) -> None:
        self._series.update({name: Series(**fields) for name, fields in series.items()})


def plain(value: Any) -> Any:
    """A Python number, or nested lists of them for an array."""
    if hasattr(value, "asnumpy"):
        value = value.asnumpy()
        value = value.reshape(()) if value.shape == (1,) else value
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
