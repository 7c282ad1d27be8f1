"""Makes a handler of any function."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._checks import accepted_by, check_count
from .._run.state import Ending, run_of
from ..events import EVENTS, EventHandler
from ..history import plain

if TYPE_CHECKING:
    from ..estimator import Estimator


class FunctionHandler(EventHandler):
    """What `on` makes. Calling it calls the function."""

    _runs_user_code = True

    def __init__(
        self, function: Callable[..., Any], event: str, every: int, name: str, priority: float
    ) -> None:
        self.function, self.event, self.every = function, event, every
        self.name, self.priority = name, priority
        self._recorded_prefixes = [name]
        self._calls = 0
        parameters = inspect.signature(function).parameters.values()
        first = next((p for p in parameters if p.kind is not p.VAR_KEYWORD), None)
        self._takes_estimator = first is not None and first.name not in _BATCH_ARGUMENTS
        self._needs_every_step = not accepted_by(function, dict.fromkeys(_BATCH_ARGUMENTS))

    def _join_run(self, estimator: Estimator) -> None:
        handlers = run_of(estimator).handlers
        earlier = handlers[: handlers.index(self)]
        count = sum(isinstance(x, FunctionHandler) and x.name == self.name for x in earlier)
        self._recorded_prefixes = [f"{self.name} ({count + 1})" if count else self.name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _handle(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool:
        run = run_of(estimator)
        self._calls += 1
        if run.evaluating or not run.active:
            count = self._calls
        elif self.event.startswith("epoch"):
            count = run.epoch + 1
        else:
            count = run.position.batch + (self.event == "batch_begin")
        if count % self.every:
            return False
        try:
            given = [estimator] if self._takes_estimator else []
            result = plain(self.function(*given, **accepted_by(self.function, kwargs)))
            if result is None or isinstance(result, bool):
                if result and self.event == "epoch_end" and not run.evaluating:
                    run.propose_stop(self, f"{self.name} ended the run", Ending.LIMIT)
                return bool(result)
            values = dict(_flattened(self._recorded_prefixes[0], result))
        except Exception as error:
            _add_note(error, f"(raised by the handler {self.name!r} at {self.event})")
            raise
        if run.active:
            run.record(values)
        return False


_BATCH_ARGUMENTS = ("batch", "pred", "label", "loss")
_CLASSES = {
    event: type(
        FunctionHandler.__name__,
        (FunctionHandler, mixin),
        {event: FunctionHandler._handle, "__module__": __name__},
    )
    for event, mixin in EVENTS.items()
}


def on(
    event: str, every: int = 1, *, name: str | None = None, priority: float = -500
) -> Callable[[Callable[..., Any]], FunctionHandler]:
    """Decorate a function to make a handler that calls it at `event`, once in `every` times.

    The function takes the estimator, and any of `batch`, `pred`, `label` and `loss` that the
    event has. A number that it returns goes into the history under `name`, which is the
    function's own by default, and a nested dict under dotted names. True is a request to stop,
    as from any handler.
    """
    if not isinstance(event, str) or event not in EVENTS:
        raise ValueError(f"event is {event!r}, but must be one of {', '.join(EVENTS)}.")
    if check_count("every", every) > 1 and event.startswith("train"):
        raise ValueError(f"{event} happens once a run, so `every` must be 1.")

    def decorate(function: Callable[..., Any]) -> FunctionHandler:
        own_name = getattr(function, "__name__", type(function).__name__).strip("<>")
        return _CLASSES[event](function, event, every, name or own_name, priority)

    return decorate


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = plain(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif isinstance(value, numbers.Real):
        yield name, value
    elif value is not None:
        raise TypeError(
            f"{name} is a {type(value).__name__}, and the history takes numbers. "
            "Return a number, a dict of them, or None."
        )


def _add_note(error: Exception, note: str) -> None:
    """The type stays, so that the caller's `except` still catches it."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error} {note}",)
    else:
        vars(error).setdefault("__notes__", []).append(note)
