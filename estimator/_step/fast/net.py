"""Calls a hybridized net's cached graph directly."""

from __future__ import annotations

from typing import Any

from ..._mxnet import Array, Block, NDArray, mx
from ..._mxnet.unmodified import NoShortcut, untouched

_is_plain = untouched(mx.gluon.HybridBlock, "__call__", "forward", "_call_cached_op", exact=False)


def check_net(net: Block, inputs: int) -> None:
    if not (_is_plain(net) and net._active):
        raise NoShortcut("The net is not hybridized as a whole.", "Call its hybridize().")
    if net._forward_hooks or net._forward_pre_hooks or net._callback:
        raise NoShortcut("The net has a hook.", "Detach it when you are done with it.")
    if inputs != 1 or (net._cached_op and (net._in_format, net._out_format) != ([0], 0)):
        raise NoShortcut("The net has several inputs or outputs.")


def apply_net(net: Block, inputs: tuple[Array, ...], fast: bool) -> Any:
    try:
        check_net(net, len(inputs))
        fast = fast and net._cached_op is not None and not net._cached_op.is_np_sym
    except NoShortcut:
        fast = False
    if not fast or type(inputs[0]) is not NDArray:
        return net(*inputs)
    (data,) = inputs
    context = data.context
    arguments = [data if is_data else each.data(context) for is_data, each in net._cached_op_args]
    return net._cached_op(*arguments)
