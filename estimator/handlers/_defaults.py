"""Adds the handlers that a run needs to those that it is given, and puts all in order."""

from __future__ import annotations

from typing import Any

from .._checks import check_handlers, check_metric_references
from .._distributed.backends import engine_of
from .._mxnet import is_a
from ..data._loader import Feed
from .gradient_update import GradientUpdateHandler
from .logging import LoggingHandler
from .metric import MetricHandler
from .stopping import StoppingHandler
from .validation import ValidationHandler


def for_fit(estimator: Any, val_data: Any, event_handlers: Any) -> list[Any]:
    given, metrics = check_handlers(event_handlers), estimator.train_metrics
    defaults: list[Any] = [StoppingHandler()]  # it takes its limits from the estimator
    if _lacks(given, GradientUpdateHandler):
        defaults.append(GradientUpdateHandler())
    if _lacks(given, MetricHandler):
        defaults.append(MetricHandler(metrics))
    if _lacks(given, ValidationHandler) and _is_not_empty(val_data, estimator.trainer):
        defaults.append(ValidationHandler(val_data, estimator.evaluate))
    if _lacks(given, LoggingHandler):
        defaults.append(LoggingHandler(metrics=metrics))
    return _in_order(given, defaults, [*metrics, *estimator.val_metrics])


def for_evaluate(estimator: Any, event_handlers: Any) -> list[Any]:
    given, metrics = check_handlers(event_handlers), estimator.val_metrics
    kinds = [kind for kind in (MetricHandler, LoggingHandler) if _lacks(given, kind)]
    return _in_order(given, [kind(metrics=metrics) for kind in kinds], metrics)


def _lacks(handlers: list[Any], kind: type) -> bool:
    return not any(is_a(each, kind) and getattr(each, "_is_main", True) for each in handlers)


def _is_not_empty(data: Any, trainer: Any) -> bool:
    if data is None or data is False:
        return False
    if hasattr(data, "shape") or Feed(data, fast=False).length() != 0:
        return True
    engine = engine_of(trainer)
    return engine is not None and engine.size > 1  # the other workers' shards may have samples


def _in_order(given: list[Any], defaults: list[Any], known_metrics: list[Any]) -> list[Any]:
    if defaults:
        for handler in given:
            check_metric_references(handler, known_metrics)
    return sorted(given + defaults, key=lambda handler: getattr(handler, "priority", 0))
