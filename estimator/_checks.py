"""Checks on the arguments that `Estimator` and its handlers take."""

from __future__ import annotations

import inspect
import numbers
import warnings
from collections.abc import Callable, Collection
from typing import Any

from ._mxnet import is_stock_handler, mx, mx_metric
from .events import EventHandler


class ContextError(RuntimeError, ValueError):
    """A bad argument, which MXNet reports as a `RuntimeError`."""


def check_metrics(metrics: Any) -> list[Any]:
    """A new flat list of metrics, with composites replaced by their members."""
    if isinstance(metrics, mx_metric.CompositeEvalMetric):
        return check_metrics(metrics.metrics)
    if isinstance(metrics, mx_metric.EvalMetric):
        return [metrics]
    given = _as_list(metrics)
    if not all(isinstance(metric, mx_metric.EvalMetric) for metric in given):
        raise ValueError(
            f"metrics must be a Metric or a list of Metric, but got {metrics!r}. "
            "Pass objects, such as mx.metric.Accuracy()."
        )
    return [member for metric in given for member in check_metrics(metric)]


def check_handlers(handlers: Any) -> list[Any]:
    """A new list of handlers."""
    given = [handlers] if _is_handler(handlers) else _as_list(handlers)
    for handler in given:
        if not _is_handler(handler):
            raise ValueError(
                f"handlers must be an EventHandler or a list of EventHandler, but got {handler!r}. "
                "Pass an instance of a class that inherits a mixin such as EpochEnd."
            )
    return given


def _is_handler(value: Any) -> bool:
    return isinstance(value, EventHandler) or is_stock_handler(value)


def _as_list(value: Any) -> list[Any]:
    if not value:
        return []
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]


def check_metric_references(handler: Any, known_metrics: Collection[Any]) -> None:
    """Refuse a handler that holds a metric which the estimator does not know."""
    for attribute in (name for name in dir(handler) if "metric" in name):
        try:
            held = getattr(handler, attribute)
        except Exception:  # a property that is not ready before training holds no metric
            continue
        for value in held if isinstance(held, (list, tuple)) else [held]:
            if isinstance(value, mx_metric.EvalMetric):
                for metric in check_metrics(value):
                    check_metric_known(handler, metric, known_metrics)


def check_metric_known(handler: Any, metric: Any, known_metrics: Collection[Any]) -> None:
    if metric not in known_metrics:
        raise ValueError(
            f"Event handler {type(handler).__name__} refers to a metric instance "
            f"{metric.name!r} outside of the known training and validation metrics. "
            "Give it one from estimator.train_metrics or estimator.val_metrics."
        )


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not (isinstance(value, numbers.Real) and value % 1 == 0 and not value < least):
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)  # type: ignore[call-overload]


def check_period(name: str, value: Any) -> int | None:
    """A count, where 0 and None mean never."""
    return check_count(name, value) if value else value


def check_positive(name: str, value: Any) -> Any:
    if not (isinstance(value, numbers.Real) and float(value) > 0):
        raise ValueError(f"{name} is {value!r}, but must be a number above 0.")
    return value


def check_loss(loss: Any) -> Any:
    if not isinstance(loss, mx.gluon.loss.Loss):
        raise ValueError(
            f"loss must be a Loss, but got {loss!r}. "
            "Pass an object, such as gluon.loss.SoftmaxCrossEntropyLoss()."
        )
    return loss


def check_context(context: Any) -> list[Any]:
    gpus = [mx.gpu(index) for index in range(mx.context.num_gpus())]
    if not context:
        if len(gpus) > 1:
            warnings.warn(
                "You have multiple GPUs, gpu(0) will be used by default. "
                "To train on more, list them: context=[mx.gpu(0), mx.gpu(1)].",
                stacklevel=4,
            )
        return gpus[:1] or [mx.cpu()]
    contexts = list(context) if isinstance(context, (list, tuple)) else [context]
    if not all(isinstance(each, type(mx.cpu())) for each in contexts):
        raise ValueError(
            f"context must be a Context or a list of Context, but got {context!r}. "
            "Pass mx.cpu(), say, or [mx.gpu(0), mx.gpu(1)]."
        )
    if len(set(contexts)) < len(contexts):
        raise ValueError(f"context repeats a device: {contexts}. List each one once.")
    for each in contexts:
        if each.device_type == "gpu" and each not in gpus:
            raise AssertionError(
                f"{each} is not available. Choose from {[mx.cpu(), *gpus]}, "
                "or install a GPU build of MXNet."
            )
    return contexts


def check_placement(
    net: Any, contexts: list[Any], exactly: bool = False, among: Collection[Any] | None = None
) -> None:
    """Refuse a net that is missing from one of `contexts` or, with `exactly`, is on others too."""

    def devices(listed: list[Any]) -> set[tuple[bool, int]]:  # all kinds of host memory are alike
        return {(each.device_type == "gpu", each.device_id) for each in listed}

    wanted = devices(contexts)
    for parameter in net.collect_params().values() if hasattr(net, "collect_params") else ():
        if parameter._data is None and not parameter._deferred_init:
            continue
        if among is not None and parameter not in among:  # the net may move data to a frozen part
            continue
        placed = devices(parameter.list_ctx())
        if not wanted <= placed or (exactly and wanted != placed):
            raise ContextError(
                f"Parameter {parameter.name!r} is initialised on {parameter.list_ctx()}, but the "
                f"estimator's context is {contexts}. Pass the net's contexts as `context`, or call "
                "net.collect_params().reset_ctx(context) before you create the Trainer."
            )


def check_number(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real) or value != value:
        raise ValueError(f"{name} is {value!r}, but must be a number.")
    return value


def check_no_scheduler(trainer: Any, handler: Any) -> None:
    if trainer.optimizer.lr_scheduler is not None:
        raise ValueError(
            f"{type(handler).__name__} sets the learning rate, but the optimizer's lr_scheduler "
            "would overrule it. Use one or the other."
        )


def accepted_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that `function` takes."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return offered
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}
