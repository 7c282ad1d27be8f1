"""What `Batches` is given, unless that is a loader: an iterable, a function or a `DataIter`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._checks import warn
from .._mxnet import Batch, mx
from .._mxnet.arrays import sliced
from ._journal import Drawing, Pass
from ._source import Source, State


def yields_batches(source: Any) -> bool:
    if isinstance(source, (str, bytes, dict, type)) or hasattr(source, "shape"):
        return False
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


class IterableSource(Source):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._is_one_shot = isinstance(source, Iterator) and not isinstance(source, mx.io.DataIter)
        self._latest: Drawing | None = None  # of a source that cannot start again
        self._has_yielded = self._part_read = False
        self._padding: int | None = None

    def noted_batches(self) -> Iterator[Batch]:
        drawing = self._drawing()
        self._latest = drawing if self._is_one_shot else None
        return drawing

    batches = noted_batches

    def batches_in_order(self, otherwise: Callable[[], None]) -> Iterator[Batch]:
        if isinstance(data := self.data, mx.io.NDArrayIter):
            drops = data.last_batch_handle != "pad" and data.num_data % data.batch_size
            if data.shuffle or drops:
                otherwise()
        return self.batches()

    def _remembers(self) -> bool:
        return type(self.data) not in (list, tuple) and super()._remembers()

    def _draws_replayed(self, earlier: list[Pass]) -> int | None:
        if getattr(self.data, "last_batch_handle", None) == "roll_over":
            return None
        return super()._draws_replayed(earlier)

    def _replay(self, passes: list[Pass]) -> bool:
        if isinstance(self.data, mx.io.MXDataIter) and self._draws_replayed(passes):
            passes = passes[-1:]  # it must read each pass to the end; this one tells if it shuffles
        return super()._replay(passes)

    def _rest_of(self, saved: Pass, used: int, state: State) -> Iterator[Batch]:
        drawing = self._latest
        if drawing is None or self.stateful_parts():
            drawing = Drawing(self.journal, saved, self._draws())
        is_past = drawing.noted.draws > saved.draws
        self._check(saved, drawing.replay(saved, used=used) and not is_past, is_open=True)
        self._latest = drawing if self._is_one_shot else None
        return drawing

    def _draws(self) -> Iterable[Any]:
        source = self.data if yields_batches(self.data) else self.data()
        if isinstance(source, mx.io.DataIter):
            source = self._without_padding(source)
        elif not yields_batches(source):
            raise ValueError(
                f"The function given to Batches returned a {type(source).__name__}. "
                "It must return an iterator of batches."
            )
        is_empty = True
        for batch in source:
            is_empty, self._has_yielded = False, True
            yield batch
        if is_empty and self._has_yielded:
            raise ValueError(
                "The source of Batches is exhausted: it can be iterated only once. Pass the "
                "function that makes the iterator, as in Batches(make_batches), or a list."
            )

    def _without_padding(self, iterator: Any) -> Iterator[Any]:
        # MXNet's file readers repeat samples if they are reset before they have reached the end.
        reads_file = isinstance(iterator, mx.io.MXDataIter)
        if not reads_file or iterator.first_batch is None:
            if reads_file and self._part_read:
                deque(iterator, maxlen=0)
            iterator.reset()
        self._part_read, padding = True, 0
        for batch in iterator:
            padding += batch.pad or 0
            yield _unpadded(iterator, batch)
        self._part_read = False
        if reads_file and self._padding not in (None, padding):
            warn(
                "This DataIter starts each pass after the samples that padded the last, so "
                "those are left out. Create it with round_batch=False.",
            )
        self._padding = padding


def _unpadded(iterator: Any, batch: Batch) -> list[Any]:
    """A `DataBatch` as [data, label], each an array or a list of them."""
    # With "roll_over", `pad` counts real samples that were carried over from the last epoch.
    pad = 0 if getattr(iterator, "last_batch_handle", None) == "roll_over" else batch.pad or 0
    fields = []
    for arrays, role in ((batch.data, "provide_data"), (batch.label, "provide_label")):
        if not arrays:
            continue
        if pad:
            described = getattr(batch, role, None) or getattr(iterator, role, None) or []
            axes = [max((getattr(each, "layout", "") or "").find("N"), 0) for each in described]
            axes += [0] * len(arrays)
            arrays = [sliced(x, axis, 0, x.shape[axis] - pad) for x, axis in zip(arrays, axes)]
        fields.append(arrays[0] if len(arrays) == 1 else list(arrays))
    return fields
