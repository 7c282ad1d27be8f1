"""Calls a hybridized net's cached graph directly."""

from __future__ import annotations

from typing import Any

from ..._mxnet import Array, Block, NDArray, mx
from ..._mxnet.unmodified import untouched

_is_plain = untouched(mx.gluon.HybridBlock, "__call__", "forward", "_call_cached_op", exact=False)


def apply_net(net: Block, inputs: tuple[Array, ...], fast: bool) -> Any:
    if not (
        fast
        and _is_plain(net)
        and net._active
        and net._cached_op is not None
        and not (net._forward_hooks or net._forward_pre_hooks or net._callback)
        and (net._in_format, net._out_format) == ([0], 0)
        and len(inputs) == 1
        and type(inputs[0]) is NDArray
        and not net._cached_op.is_np_sym
    ):
        return net(*inputs)
    (data,) = inputs
    context = data.context
    arguments = [data if is_data else each.data(context) for is_data, each in net._cached_op_args]
    return net._cached_op(*arguments)
