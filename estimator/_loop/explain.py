"""Says which shortcuts a `fit` would take, by asking each the questions that it asks in a run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .._mxnet import Data, amp_is_on, mx, trainers
from .._mxnet.parameters import trainers_of
from .._mxnet.throttle import has_python_operators
from .._mxnet.unmodified import KNOWN_MXNET, NoShortcut, name_of
from .._step.fast.bound import MOST_BYTES, bytes_needed, check_environment, shapes_inside
from .._step.fast.kept import kept_by
from .._step.fast.loss import check_loss, is_hybridized
from .._step.fast.net import check_net
from .._step.fast.optimizer import check_update
from .._step.fast.tracing import trace
from .._step.fast.update_rules import has_kernel
from .._step.fast.whole import UNEVEN_MEAN, Plans
from ..batch_processor import fields_of
from ..data import Batches
from ..data._array_batches import check_gathering, shapes_of_batch
from ..metrics._registry import runs_compiled

if TYPE_CHECKING:
    from ..estimator import Estimator


def explain(estimator: Estimator, data: Data, users_step: str | None) -> str:
    """`users_step` names the method of the user's that computes the gradients, if there is one."""
    on_gpus = all(context.device_type == "gpu" for context in estimator.context)
    own = partial(_in_our_step, users_step)
    checks: dict[str, Callable[[], str]] = {
        "Gathering batches": partial(_gathering, data),
        "The step as one graph": partial(own, _whole_step, estimator, data),
        "The net's graph, called directly": partial(own, _net, estimator),
        "The loss as a graph": partial(own, _loss, estimator),
        "Pinned transfers": partial(own, _staging),
        "The optimizer's update": partial(_update, estimator, on_gpus),
        "Running ahead": _running_ahead,
    }
    lines = {title: _answer(estimator, check) for title, check in checks.items()}
    if lines["The step as one graph"].startswith("yes"):  # which leaves nothing for these to do
        del lines["The net's graph, called directly"], lines["The loss as a graph"]
    if not on_gpus:
        del lines["Pinned transfers"]
    lines["Compiled metrics"] = _metrics(estimator)
    return "\n".join(f"{title}: {answer}" for title, answer in lines.items())


def _answer(estimator: Estimator, check: Callable[[], str]) -> str:
    try:
        if not estimator.fast_paths:
            raise NoShortcut(
                "Shortcuts are turned off.",
                "Leave out fast_paths=False and ESTIMATOR_FAST_PATHS=0.",
            )
        if not (KNOWN_MXNET or check is _running_ahead):
            raise NoShortcut(f"This is MXNet {mx.__version__}.", "Install 1.9.1.")
        return f"yes{check()}."
    except NoShortcut as refusal:
        return f"no. {refusal.reason}" + f"\n    Remedy: {refusal.remedy}" * bool(refusal.remedy)


def _in_our_step(users_step: str | None, check: Callable[..., str], *arguments: Any) -> str:
    if users_step is not None:
        raise NoShortcut(
            f"{users_step} computes the gradients, unless it calls its base class.",
            "If it only picks fields, use BatchProcessor(inputs=, labels=).",
        )
    return check(*arguments)


def _gathering(data: Data) -> str:
    if isinstance(data, Batches):
        is_loader = isinstance(data.source, mx.gluon.data.DataLoader)
        raise NoShortcut(
            "Batches takes what its source yields.", "Pass the loader itself." * is_loader
        )
    check_gathering(data)
    return ""


def _whole_step(estimator: Estimator, data: Data) -> str:
    if any(context.device_type != "cpu" for context in estimator.context):
        raise NoShortcut("On a GPU, MXNet would fuse the graph and round otherwise.")
    if amp_is_on() or trainers.loss_scaler(estimator.trainer) or mx.is_np_shape():
        raise NoShortcut("AMP or numpy mode is on.")
    inputs, labels, weights = fields_of(estimator.batch_processor)
    if weights:
        raise NoShortcut(
            "The batch has sample weights.", "Pass them as labels to a hybridized loss."
        )
    check_environment()
    traced = trace(estimator.net, estimator.loss, len(inputs), len(labels), training=True)
    if refusal := kept_by(estimator, Plans).refusal(estimator.net, estimator.loss):
        raise refusal
    shapes = shapes_of_batch(data)
    if shapes is None or not set(range(len(shapes))) >= {*inputs, *labels}:
        return f", for batches whose graph fits in {MOST_BYTES >> 20} MiB"
    count, size = len(estimator.context), shapes[0][0]
    larger, smaller = (
        [(samples, *shapes[i][1:]) for i in (*inputs, *labels)]
        for samples in (-(-size // count), max(size // count, 1))
    )
    bytes_needed(traced, larger, training=True, copies=count)
    if larger != smaller and len({shapes_inside(traced, x)[-1] for x in (larger, smaller)}) == 1:
        raise NoShortcut(*UNEVEN_MEAN)
    return ""


def _net(estimator: Estimator) -> str:
    check_net(estimator.net, len(fields_of(estimator.batch_processor)[0]))
    return ""


def _loss(estimator: Estimator) -> str:
    if not is_hybridized(estimator.loss):
        check_loss(estimator.loss)
    return ""


def _staging() -> str:
    return ", for fields of 64 KiB to 256 MiB in a list or tuple"


def _update(estimator: Estimator, on_gpus: bool) -> str:
    listed, ways = trainers_of(estimator), {}
    for index, trainer in enumerate(listed):
        if len(listed) > 1 and all(p.grad_req == "null" for p in trainers.parameters_of(trainer)):
            continue
        try:
            rule, dtype = check_update(trainer)
        except NoShortcut as refusal:
            which = f"For trainer[{index}]: " * (len(listed) > 1)
            raise NoShortcut(which + refusal.reason, refusal.remedy) from None
        in_c = not on_gpus and has_kernel(rule, dtype)
        ways[index] = ", in C" if in_c else ", by MXNet's operators"
    if len(set(ways.values())) > 1:
        return "".join(f"{way} for trainer[{index}]" for index, way in ways.items())
    return next(iter(ways.values()), "")


def _running_ahead() -> str:
    if has_python_operators():
        raise NoShortcut(
            "A Custom operator runs Python beside the loader.", "Build it from MXNet's operators."
        )
    return ""


def _metrics(estimator: Estimator) -> str:
    metrics = [*estimator.train_metrics, *estimator.val_metrics]
    slow = dict.fromkeys(name_of(metric) for metric in metrics if not runs_compiled(metric))
    if not slow:
        return "yes."
    return (
        f"no. The update of {', '.join(slow)} is Python, and may wait for each batch.\n"
        "    Remedy: Use one from estimator.metrics, or measure it in validation only."
    )
