"""Metrics by name, groups of them, and compiled speed for MXNet's own metric objects."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from .._checks import is_from_package
from .._mxnet import Metric, mx_metric
from ._base import REGISTRY, Compiled, Names


class CompositeEvalMetric(mx_metric.CompositeEvalMetric):
    """Several metrics that are updated and read together."""

    def __init__(
        self,
        metrics: Iterable[Metric] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__([create(each) for each in metrics or []], name, output_names, label_names)

    def add(self, metric: Metric) -> None:
        super().add(create(metric))

    def get(self) -> tuple[list[str], list[Any]]:
        return _unzipped(metric.get_name_value() for metric in self.metrics)

    def get_global(self) -> tuple[list[str], list[Any]]:
        return _unzipped(metric.get_global_name_value() for metric in self.metrics)

    def state_dict(self) -> dict[str, Any]:
        with as_compiled(self.metrics):
            return {"metrics": [metric.state_dict() for metric in self.metrics]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with as_compiled(self.metrics):
            for metric, part in self._paired_with(state["metrics"]):
                metric.load_state_dict(part)

    def merge(self, other: CompositeEvalMetric) -> CompositeEvalMetric:
        with as_compiled([*self.metrics, *other.metrics]):
            for metric, part in self._paired_with(other.metrics):
                metric.merge(part)
        return self

    def _paired_with(self, parts: list[Any]) -> Iterator[tuple[Any, Any]]:
        if len(parts) != len(self.metrics):
            raise ValueError(
                f"This composite has {len(self.metrics)} metrics, and the other {len(parts)}. "
                "Both must hold the same metrics, in the same order."
            )
        return zip(self.metrics, parts)


def _unzipped(groups: Iterable[list[tuple[str, Any]]]) -> tuple[list[str], list[Any]]:
    pairs = [pair for group in groups for pair in group]
    return [name for name, _ in pairs], [value for _, value in pairs]


def is_built_in(metric: Metric) -> bool:
    """Whether its class is MXNet's or ours, and no subclass of the user's."""
    return type(metric).__module__ == mx_metric.__name__ or is_from_package(metric)


def built_in_kind(metric: Metric) -> type[Compiled] | None:
    """Our class of the name that the metric's class, or a base, has in MXNet or here."""
    modules = (mx_metric.__name__, f"{__package__}.")
    bases = (base for base in type(metric).__mro__ if base.__module__.startswith(modules))
    return next((REGISTRY[base.__name__] for base in bases if base.__name__ in REGISTRY), None)


def _in_place_of(stock: type) -> type[Compiled] | None:
    ours = REGISTRY.get(stock.__name__)
    return ours if ours is not None and stock in ours.__bases__ else None


@cache
def _new_by_name() -> dict[str, type[Compiled]]:
    """Those that MXNet 1 lacks, by their classes' names and by their default names."""
    new = [
        cls for name, cls in REGISTRY.items() if [x.__name__ for x in cls.__mro__].count(name) == 1
    ]
    by_default_name = {inspect.signature(cls).parameters["name"].default: cls for cls in new}
    return {cls.__name__.lower(): cls for cls in new} | by_default_name


def create(metric: Metric, *args: Any, **kwargs: Any) -> Any:
    """As `mx.metric.create`, but a name or a config gives the compiled metric."""
    if isinstance(metric, list):
        return CompositeEvalMetric([create(each, *args, **kwargs) for each in metric])
    if isinstance(metric, str) and metric.startswith("["):
        name, settings = json.loads(metric)
        return create(name, **settings)
    if isinstance(metric, str) and metric.startswith("{"):
        metric = json.loads(metric)
    if isinstance(metric, dict):
        return create(**metric)
    if isinstance(metric, str):
        stock = mx_metric.registry.get_registry(mx_metric.EvalMetric).get(metric.lower())
        if stock is mx_metric.CompositeEvalMetric:
            return CompositeEvalMetric(*args, **kwargs)
        if cls := _in_place_of(stock) if stock else _new_by_name().get(metric.lower()):
            return cls(*args, **kwargs)
    return mx_metric.create(metric, *args, **kwargs)


@contextmanager
def as_compiled(metrics: Iterable[Metric]) -> Iterator[None]:
    """Lend MXNet's own metric objects our classes, so that they stay the user's objects."""
    with ExitStack() as stack:
        for metric in metrics:
            cls = _in_place_of(type(metric))
            if cls is not None and "update" not in vars(metric):
                stack.enter_context(_lent(metric, cls))
        yield


def runs_compiled(metric: Metric) -> bool:
    cls = _in_place_of(type(metric)) or type(metric)
    return cls.update.__module__.startswith(f"{__package__}.") and "update" not in vars(metric)


@contextmanager
def _lent(metric: Metric, cls: type) -> Iterator[None]:
    metric._lent_by, metric.__class__ = type(metric), cls
    try:
        yield
        metric._settle()
    finally:
        with suppress(Exception):  # anything left to raise would hide the error under way
            metric._settle()
        metric.__class__ = metric.__dict__.pop("_lent_by")
        for name in ("_accumulator", "_global_moments"):
            metric.__dict__.pop(name, None)
