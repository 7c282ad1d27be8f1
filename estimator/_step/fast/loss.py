"""Runs one of MXNet's own losses as a single cached graph, and leaves the user's object alone."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ..._mxnet import Array, Block, NDArray, amp_is_on, mx
from ..._mxnet.unmodified import NoShortcut, name_of, untouched

_losses = mx.gluon.loss
# The losses whose graph gives the very values and gradients of their step-by-step form.
KNOWN_LOSSES = {
    _losses.SoftmaxCrossEntropyLoss: ("_axis", "_sparse_label", "_from_logits"),
    _losses.SigmoidBinaryCrossEntropyLoss: ("_from_sigmoid",),
    _losses.L1Loss: (),
    _losses.L2Loss: (),
    _losses.HuberLoss: ("_rho",),
    _losses.HingeLoss: ("_margin",),
    _losses.SquaredHingeLoss: ("_margin",),
    _losses.LogisticLoss: ("_label_format",),
}
_IS_PLAIN = {
    kind: untouched(kind, "__call__", "forward", "hybrid_forward") for kind in KNOWN_LOSSES
}
_PLAIN_VALUES = (int, float, bool, str, type(None))


@lru_cache(maxsize=64)
def _graph(
    kind: type, settings: tuple[Any, ...], count: int, inlined: bool
) -> tuple[Any, list[int]]:
    twin: Any = object.__new__(kind)
    vars(twin).update(zip(("_weight", "_batch_axis", *KNOWN_LOSSES[kind]), settings))
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with mx.name.NameManager():
        graph = twin.hybrid_forward(mx.sym, *(mx.sym.var(str(i)) for i in range(count)))
    flags = [("inline_limit", 1 << 20)] * inlined
    return mx.nd.CachedOp(graph, flags), [int(name) for name in graph.list_inputs()]


def remedy_for_python(block: Any) -> str:
    is_hybrid = isinstance(block, mx.gluon.HybridBlock)
    return "Call its hybridize()." if is_hybrid else "Make it a HybridBlock, and hybridize that."


def check_loss(loss: Any) -> tuple[Any, ...]:
    """Returns the settings that its graph depends on."""
    kind = type(loss)
    if kind not in KNOWN_LOSSES or not _IS_PLAIN[kind](loss):
        raise NoShortcut(f"{name_of(loss)} runs its own Python.", remedy_for_python(loss))
    if loss._forward_hooks or loss._forward_pre_hooks:
        raise NoShortcut("The loss has a hook.", "Detach it when you are done with it.")
    if mx.is_np_shape() or amp_is_on():
        raise NoShortcut("AMP or numpy mode is on.")
    settings = (loss._weight, loss._batch_axis, *(vars(loss)[name] for name in KNOWN_LOSSES[kind]))
    if not all(type(setting) in _PLAIN_VALUES for setting in settings):
        raise NoShortcut("A setting of the loss is not a Python number.", "Give it a float.")
    return settings


def _cached(loss: Any, arguments: list[Array]) -> tuple[Any, list[int]] | None:
    if is_hybridized(loss) or len(arguments) not in (2, 3):
        return None
    if any(type(argument) is not NDArray for argument in arguments):
        return None
    try:
        settings = check_loss(loss)
    except NoShortcut:
        return None
    kind: Any = type(loss)
    return _graph(kind, settings, len(arguments), _would_be_fused(arguments[0]))


def is_hybridized(block: Block) -> bool:
    return bool(getattr(block, "_active", False))


def _would_be_fused(array: Array) -> bool:
    """On a GPU MXNet fuses a graph unless it is inlined, and fused kernels round otherwise."""
    return array.context.device_type == "gpu"


def apply_loss(loss: Block, arguments: list[Array], fast: bool) -> Any:
    cached = _cached(loss, arguments) if fast else None
    if cached is not None:
        operator, order = cached
        try:
            return operator(*(arguments[index] for index in order))
        except mx.MXNetError:
            pass  # the plain path either copes with these shapes, or raises the error users know
    return loss(*arguments)
