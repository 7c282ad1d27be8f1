"""Notes what it takes to make the passes over some data again, and to check that they are alike.

A sampler or a stream may keep any state, and may draw from numpy's or Python's generator at any
moment. So its state is not saved but made again: each pass is drawn anew, with the generators as
they stood. A *draw* is a loader's list of samples, or any other source's batch.
"""

from __future__ import annotations

import copy
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from .._mxnet import generators
from .._mxnet.arrays import arrays_in

# Of 2.5 kB each. One is made whenever a source draws from a generator after something else has.
MAX_MARKS = 1024
MAX_PASSES = 1000
_END: Any = object()
_SAVED = ("number", "start", "draws", "has_ended", "checks", "known_until")


@dataclass
class Pass:
    number: int
    start: dict[str, Any]  # the state of the data's parts as it began
    marks: dict[int, list[bytes]]  # the generators that must be set before each draw
    draws: int = 0
    has_ended: bool = False
    checks: list[list[int]] = field(default_factory=list)  # a draw's number, and its checksum
    known_until: int | None = None  # the first draw that cannot be made again

    def is_like(self, other: Pass) -> bool:
        return (self.number, self.checks[:1]) == (other.number, other.checks[:1])

    def forget_from(self, draw: int) -> None:
        self.known_until = draw if self.known_until is None else min(draw, self.known_until)


class Journal:
    def __init__(self) -> None:
        self.is_kept = False  # in full, for a run that saves checkpoints
        self.passes: list[Pass] = []
        self.first_attributes: dict[str, dict[str, Any]] = {}
        self.latest: Drawing | None = None  # which this process can go on with
        self._inner_marks = 0

    @property
    def count(self) -> int:
        return self.passes[-1].number + 1 if self.passes else 0

    def begin(self, start: dict[str, Any], keeps_earlier: bool) -> Pass:
        latest = Pass(self.count, start, {0: generators.snapshots()})
        if keeps_earlier and self.is_kept:
            self.replace([*self.passes[1 - MAX_PASSES :], latest])
        else:
            self.replace([latest])
        return latest

    def replace(self, passes: list[Pass]) -> None:
        self.passes = passes
        self._inner_marks = sum(len(each.marks) - 1 for each in passes)

    def mark(self, current: Pass, snapshots: list[bytes]) -> None:
        """At the limit the oldest passes give way: a later one that checks out vouches for them."""
        while self._inner_marks >= MAX_MARKS:
            oldest = next((each for each in self.passes if len(each.marks) > 1), current)
            if oldest is current:
                return current.forget_from(current.draws)
            oldest.forget_from(min(oldest.marks.keys() - {0}))
            oldest.marks = {0: oldest.marks[0]}
            self.replace(self.passes)
        self._inner_marks += 1
        current.marks[current.draws] = snapshots


def as_state(passes: list[Pass]) -> dict[str, Any]:
    marks = [(i, *pair) for i, each in enumerate(passes) for pair in each.marks.items()]
    return {
        "passes": [{name: getattr(each, name) for name in _SAVED} for each in passes],
        "marked": [x for i, draw, snapshots in marks for _ in snapshots for x in (i, draw)],
        "marks": np.frombuffer(b"".join(x for *_, snapshots in marks for x in snapshots), np.uint8),
    }


def passes_in(state: dict[str, Any]) -> list[Pass]:
    passes = [Pass(**copy.deepcopy(fields), marks={0: []}) for fields in state["passes"]]
    snapshots = state["marks"].reshape(-1, generators.SNAPSHOT_SIZE)
    for index, draw, snapshot in zip(state["marked"][::2], state["marked"][1::2], snapshots):
        passes[index].marks.setdefault(draw, []).append(snapshot.tobytes())
    return passes


def checksum(draw: Any) -> int:
    """Of a batch's arrays, or of a list of samples."""
    result, arrays = 0, [x for x in arrays_in(draw) if x.shape]
    for each in arrays or [_numbers(draw)]:
        is_sparse = getattr(each, "stype", "default") != "default"
        for part in [each.data, each.indices] if is_sparse else [each]:
            values = np.asarray(part.asnumpy() if hasattr(part, "asnumpy") else part)
            result = result if values.dtype.hasobject else zlib.crc32(values.tobytes(), result)
    return result


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, (list, tuple, range)):
        return np.array([x for item in value for x in _numbers(item)], float)
    return np.array([value] if isinstance(value, (int, float, np.number)) else [], float)


class Drawing(Iterator[Any]):
    """The draws of one pass, noted as they are made."""

    def __init__(self, journal: Journal, noted: Pass, draws: Iterable[Any]) -> None:
        self.noted, self._journal = noted, journal
        self.samples: array[int] | None = None  # all that were drawn, if they are being listed
        self.most_samples = 0  # past which some must be repeats, and the list is of no use
        self.is_lazy = False  # it has drawn from a generator since its first draw
        self.ends = [0]  # of each draw among those
        self._draws = _lazily(draws)
        self._ahead: deque[Any] = deque()  # drawn again, and yet to be used
        self._left: list[Any] = [None, None]  # each generator as a replay would have it, if known

    def __next__(self) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        noted, is_kept = self.noted, self._journal.is_kept
        before = generators.snapshots() if is_kept else []
        draw = next(self._draws, _END)
        if is_kept and not noted.has_ended:
            self._note_generators(before, generators.snapshots())
        if draw is _END:
            noted.has_ended = True
            raise StopIteration
        if is_kept and not noted.draws & (noted.draws + 1):  # 0, 1, 3, 7: a batch's must be awaited
            noted.checks.append([noted.draws, checksum(draw)])
        noted.draws += 1
        self._list_samples(draw)
        return draw

    def from_start(self) -> Iterator[Any]:
        """The samples that it has listed, and then its further draws."""
        listed, ends = self.samples or array("q"), self.ends
        return chain((listed[a:b].tolist() for a, b in zip(ends, ends[1:])), self._draws)

    def unnoted(self) -> Iterator[Any]:
        return chain(self._ahead, self._draws)

    def _note_generators(self, before: list[bytes], after: list[bytes]) -> None:
        used = [index for index in range(len(after)) if before[index] != after[index]]
        disturbed = [before[index] for index in used if before[index] != self._left[index]]
        self.is_lazy |= bool(used and self.noted.draws)
        if not self.noted.draws:
            self.noted.marks[0] = disturbed
        elif disturbed:
            self._journal.mark(self.noted, disturbed)
        for index in used:
            self._left[index] = after[index]

    def _list_samples(self, draw: Any) -> None:
        if self.samples is not None:
            try:
                self.samples.extend(iter(draw))
                self.ends.append(len(self.samples))
            except (TypeError, OverflowError):  # they are not plain indices
                self.samples = None
        if self.samples is not None and len(self.samples) > self.most_samples:
            self.samples = None

    def replay(self, saved: Pass, until: int | None = None, used: int | None = None) -> bool:
        """Make the draws of `saved` that are yet to be made, and return whether they were alike.

        It stops at draw `until`. Those from `used` on are kept, to be yielded next.
        """
        checks, is_alike = dict(map(tuple, saved.checks)), True  # type: ignore[arg-type,var-annotated]
        begin = 0 if self.noted is saved else self.noted.draws
        self.noted, self._left = saved, [None, None]
        end = saved.draws + saved.has_ended
        for index in range(begin, end if until is None else min(until, end)):
            generators.set_snapshots(saved.marks.get(index, ()))
            draw = next(self._draws, _END)
            if draw is _END or index == saved.draws:
                return is_alike and draw is _END and index == saved.draws
            if index in checks and (saved.known_until is None or index < saved.known_until):
                is_alike &= checksum(draw) == checks[index]
            self._list_samples(draw)
            if used is not None and index >= used:
                self._ahead.append(copy.copy(draw))  # a sampler may fill one list again and again
        return is_alike


def _lazily(draws: Iterable[Any]) -> Iterator[Any]:
    for draw in draws:  # noqa: UP028 (`yield from` would close a stream that others still read)
        yield draw
