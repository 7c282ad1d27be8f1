"""The workers of a run. This is the crew of one; `_team.Team` makes several agree."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# In place of a batch, on a worker whose shard has run out before the others'.
IDLE: Any = object()


class Crew:
    """On a team, every method that speaks of the workers waits for all of them to call it."""

    rank = 0
    size = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def joined(self, estimator: Any) -> AbstractContextManager[None]:
        """Surrounds a run, so that an error on one worker ends it on all."""
        return nullcontext()

    def sharing(self, duty: str) -> Crew:
        """This crew, if all its workers have like handlers for `duty`; or else a crew of one."""
        return self

    def gather(self, value: Any) -> list[Any]:
        """Each worker's value, in the order of their ranks."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """The first worker's value."""
        return self.gather(value if self.first else None)[0]

    def merge(self, metrics: list[Any]) -> None:
        """Give every worker's metrics the counts of all."""

    def agree(self, run: Any) -> None:
        """Make a stop on any worker a stop on all."""

    def compare_weights(self) -> None:
        """Warn if the workers' weights have drifted apart."""

    def share_order(self, data: Any) -> None:
        """Have all shuffle `data` alike, though an error or a peek took some a pass further."""

    def agree_after_this_batch(self) -> None:
        """Ask for `leaves_epoch` to agree now, if it would not anyway."""

    def is_turn_to_talk(self, run: Any) -> bool:
        """Whether this is one of the batches after which the workers agree anyway."""
        return True

    def steps(self, estimator: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """This worker's batch for each step of the epoch, or `IDLE`."""
        return batches

    def share_weights(self, estimator: Any, data: Any) -> None:
        """Give all workers the first one's weights now, and not at the first step."""

    def leaves_epoch(self, run: Any) -> bool:
        return run.position.epoch_abandoned or run.stop is not None

    def before_step(self, estimator: Any, batch: Any) -> None:
        """Before the first step, give all workers the first one's weights."""

    def step_size(self, trainer: Any, size: int, mark_fresh: bool) -> float:
        """What to divide the gradient of all workers by. `size` is this one's, or 0 if idle."""
        return size

    def tick(self) -> None:
        """Note that this worker is making progress."""
