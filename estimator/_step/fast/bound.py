"""A traced step, bound to the weights of one CPU context and to memory for one shape of batch."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._mxnet import Array, mx
from ..._mxnet.parameters import is_fresh, set_fresh
from ..._mxnet.unmodified import NoShortcut
from ._driver import HAS_KERNELS, BoundGraph
from .tracing import Trace

# A bound graph keeps its memory. It gains little on a larger net, whose operators take the time.
MOST_BYTES = 24 << 20
# Each would have an executor run other operators than the plain path, or draw other numbers.
_ENVIRONMENT = (
    "MXNET_SUBGRAPH_BACKEND",
    "MXNET_BACKWARD_DO_MIRROR",
    "MXNET_CPU_PARALLEL_RAND_COPY",
)


def check_environment() -> None:
    if not HAS_KERNELS:
        raise NoShortcut("This build of MXNet hides how oneDNN lays out its arrays.")
    for name in _ENVIRONMENT:
        if os.environ.get(name, "NONE") != "NONE":
            raise NoShortcut(f"The environment sets {name}.", "Unset it.")


def shapes_inside(trace: Trace, shapes: list[Any]) -> list[tuple[int, ...]]:
    """Those of the fields and of every operator's output. The last output's is last."""
    inner = trace.outputs.get_internals()
    known = {name: x.shape for name, x in trace.parameters.items() if x.shape and min(x.shape) > 0}
    try:
        inferred = inner.infer_shape_partial(**known, **{str(i): x for i, x in enumerate(shapes)})
    except mx.MXNetError as error:
        raise NoShortcut("The net and the loss do not fit the batch's shapes.") from error
    named = zip(inner.list_outputs(), inferred[1])
    found = [shape for name, shape in named if name not in trace.parameters]
    if not all(shape and all(shape) for shape in found):
        raise NoShortcut("The graph's shapes do not follow from those of the batch.")
    return found


def bytes_needed(
    trace: Trace, shapes: list[Any], training: bool, left: int = MOST_BYTES, copies: int = 1
) -> int:
    """At most, for fields of these shapes. Raises `NoShortcut` if that is more than is `left`."""
    values = sum(map(math.prod, shapes_inside(trace, shapes)))
    types = [np.dtype(each.dtype).itemsize for each in trace.parameters.values()]
    size = values * max(types, default=4) * (1 + training) * copies
    if size > left:
        raise NoShortcut(
            f"The graph would hold {size / 2**20:.0f} MiB, and all of an estimator's may hold "
            f"{MOST_BYTES >> 20}. MXNet's operators take most of such a step's time."
        )
    return size


class Bound:
    def __init__(self, trace: Trace, fields: tuple[Array, ...], training: bool) -> None:
        context, symbol = fields[0].context, trace.outputs
        inputs = [mx.nd.empty(field.shape, context, field.dtype) for field in fields]
        try:
            arrays = {name: each.data(context) for name, each in trace.parameters.items()}
            trained = {
                n: p for n, p in trace.parameters.items() if training and p.grad_req != "null"
            }
            grads = {name: each.grad(context) for name, each in trained.items()}
            arrays.update({str(position): array for position, array in enumerate(inputs)})
            # For cpu(0) by default, MXNet would swap in oneDNN's fused operators. With groups, it
            # places each operator with its inputs.
            executor = symbol.bind(
                mx.cpu(context.device_id + 1),
                [arrays[name] for name in symbol.list_arguments()],
                grads or None,
                dict.fromkeys(grads, "write"),
                [arrays[name] for name in symbol.list_auxiliary_states()],
                {"all": context},
            )
            self._trained = [arrays[name] for name in grads]
            self.graph = BoundGraph(executor, inputs, self._trained)
        except (RuntimeError, ValueError, mx.gluon.parameter.DeferredInitializationError) as error:
            raise NoShortcut("MXNet cannot bind the graph to this batch.") from error
        if training and not grads:
            raise NoShortcut("No parameter is trained.")
        if any(output.context != context for output in executor.outputs):
            raise NoShortcut("MXNet has placed the graph on another context.")
        self.loss_shape = executor.outputs[-1].shape
        self._statistics = executor.aux_arrays
        self._written = [*grads.values(), *executor.aux_arrays]

    def rehearse(self, fields: tuple[Array, ...], train_mode: bool) -> list[Any]:
        """The outcome of a step, of which no trace is left for the plain path to find."""
        statistics = [array.copy() for array in self._statistics]
        outcome = self.outcome(self.graph.run(fields, train_mode))
        for before, array in zip(statistics, self._statistics):
            before.copyto(array)
        for weights in self._trained:
            set_fresh(weights, False)
        return outcome

    def outcome(self, outputs: Sequence[Array]) -> list[Any]:
        """All that the step which gave these outputs has written."""
        arrays = (array.asnumpy() for array in (*outputs, *self._written))
        digests = [(x.shape, x.dtype, hash(x.tobytes())) for x in arrays]
        return [*digests, *map(is_fresh, self._trained)]
