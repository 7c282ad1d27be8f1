"""Where a run has got to. The loop advances it, and handlers read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from .._distributed.workers import Crew
from .._mxnet import is_ours
from ..history import History

# The points between events at which a handler can ask to be called. They spare MXNet's handlers
# new base classes, which could break the order of a subclass' bases.
Moment = Literal[
    "started",  # every train_begin has run, so a checkpoint has been found or not
    "positioned",  # the data stands at the next batch, and a resumed run can restore the rest
    "batches_done",  # before epoch_end
    "event_done",  # after batch_end or epoch_end
    "paused",  # the run is to stop here, and go on from here when it is resumed
    "finishing",  # before train_end
    "evaluation_begins",
    "evaluation_batch_done",
    "evaluation_done",  # its values are in the history
]


class Ending(Enum):
    """What a resumed run makes of a stop."""

    FINAL = "final"  # it stays stopped
    LIMIT = "limit"  # it goes on if its limits allow
    PAUSE = "pause"  # it goes on; the epoch is left open, so epoch_end is not called


class FetchAbandoned(BaseException):
    """Raised into a wait for a batch that will not come, so that the run can be paused."""


class Stop(NamedTuple):
    reason: str
    ending: Ending


@dataclass
class Position:
    epoch: int = 0  # the epoch under way, or the next one
    batch: int = 0  # batches trained in all
    batch_in_epoch: int = 0
    epoch_abandoned: bool = False  # a handler has ended this epoch early
    epoch_closed: bool = False  # a limit cut this epoch short, and epoch_end has been called


@dataclass
class RunState:
    active: bool = False
    position: Position = field(default_factory=Position)
    history: History = field(default_factory=History)
    stop: Stop | None = None
    proposals: dict[int, Stop] = field(default_factory=dict)
    catches_signals: bool = False
    signal: str | None = None  # the name of the one that was caught
    fetching: bool = False  # waiting for a batch from the loader's workers
    handlers: list[Any] = field(default_factory=list)
    crew: Crew = field(default_factory=Crew)
    feed: Any = None
    tracker: Any = None
    epoch: int = 0  # the epoch that events and measurements now belong to
    resumed: bool = False
    unscheduled_saves: bool = False  # a checkpoint may be saved after any batch
    save_guards: list[Callable[[], bool]] = field(default_factory=list)  # each can veto a save
    evaluation_axis: int | None = None  # the batch axis of the evaluation under way
    evaluation_name: str = "validation"
    evaluation_crew: Crew | None = None
    evaluations: int = 0
    # Each puts other weights in the net for a while, such as an average, to be judged.
    weight_views: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)
    shared: dict[Any, Any] = field(default_factory=dict)  # for handlers to share a resource
    cleanup: ExitStack = field(default_factory=ExitStack)
    _callbacks: dict[Moment, list[Callable[[], None]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    @property
    def evaluating(self) -> bool:
        return self.evaluation_axis is not None

    def ends_as(self, ending: Ending) -> bool:
        return self.stop is not None and self.stop.ending is ending

    def request_stop(self, reason: str, ending: Ending = Ending.FINAL) -> None:
        """The first reason holds, unless a later one is more final."""
        order = (Ending.PAUSE, Ending.LIMIT, Ending.FINAL)
        if self.stop is None or order.index(ending) > order.index(self.stop.ending):
            self.stop = Stop(reason, ending)

    def propose_stop(self, handler: Any, reason: str, ending: Ending) -> None:
        """A subclass may overrule its base, so its stop waits for a true result from epoch_end."""
        if is_ours(handler):
            self.request_stop(reason, ending)
        else:
            self.proposals[id(handler)] = Stop(reason, ending)

    def may_save(self) -> bool:
        sound = all(guard() for guard in self.save_guards)
        return all(self.crew.sharing("checkpoints").gather(sound))

    @contextmanager
    def evaluated_weights(self) -> Iterator[None]:
        """Put in the net the weights that validation judges."""
        views, self.weight_views = self.weight_views, []  # so that this can be nested
        try:
            with ExitStack() as stack:
                for view in views:
                    stack.enter_context(view())
                yield
        finally:
            self.weight_views = views

    @contextmanager
    def evaluated_by(self, crew: Crew) -> Iterator[None]:
        outer, self.evaluation_crew = self.evaluation_crew, crew
        try:
            yield
        finally:
            self.evaluation_crew = outer

    def record(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.history._record(name, value, self.epoch, self.position.batch)

    def at(self, moment: Moment, callback: Callable[[], None]) -> None:
        """Call `callback` at the next such moment; at once, if a loop of the user's own runs."""
        if self.active:
            self._callbacks[moment].append(callback)
        elif moment in ("started", "event_done"):
            callback()

    def at_every(self, moment: Moment, callback: Callable[[], None]) -> None:
        def repeat() -> None:
            callback()
            self.at(moment, repeat)

        if self.active:
            self.at(moment, repeat)

    def reach(self, moment: Moment) -> None:
        for callback in self._callbacks.pop(moment, ()):
            callback()


def run_of(estimator: Any) -> RunState:
    """The run under way, or an idle one."""
    run = getattr(estimator, "_run_state", None)
    if not isinstance(run, RunState):
        run = RunState()
        if hasattr(estimator, "__dict__"):  # a loop of the user's own may pass None
            estimator._run_state = run
    return run
