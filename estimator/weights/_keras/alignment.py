"""Lines up two sequences of which either may have more, and keeps only what is certain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator


def align(
    targets: int,
    items: int,
    pairings: Callable[[int, int], Iterable[tuple[int, int]]],
    omissions: Callable[[int], Iterable[int]] = lambda start: (1,),
) -> dict[int, range | None]:
    """The items that each target gets in every cheapest alignment, or None where those differ.

    `pairings(target, start)` gives the number of items that the target could take, with the cost.
    `omissions(start)` gives the numbers of items that could be left out at once. Leaving those out
    costs 1, as does leaving out a target. A target that never gets any items is not in the result.
    """

    def moves(target: int, start: int) -> Iterator[tuple[int, int, int]]:
        if target < targets:
            yield target + 1, start, 1
        if start < items:
            yield from ((target, start + count, 1) for count in omissions(start))
        if target < targets and start < items:
            yield from ((target + 1, start + n, cost) for n, cost in pairings(target, start))

    remaining = {(targets, items): 0}
    for target in reversed(range(targets + 1)):
        for start in reversed(range(items + 1)):
            costs = (remaining[i, j] + cost for i, j, cost in moves(target, start))
            remaining[target, start] = min(costs, default=0)

    options: dict[int, set[range]] = defaultdict(set)
    reached, pending = {(0, 0)}, [(0, 0)]
    while pending:
        target, start = pending.pop()
        for i, j, cost in moves(target, start):
            if remaining[i, j] + cost == remaining[target, start]:
                if i > target:
                    options[target].add(range(start, j))  # all empty ranges are equal
                if (i, j) not in reached:
                    reached.add((i, j))
                    pending.append((i, j))
    return {i: each.pop() if len(each) == 1 else None for i, each in options.items() if any(each)}
