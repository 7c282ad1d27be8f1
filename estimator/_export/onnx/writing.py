"""The steps of an export to ONNX: trace the net, translate its graph, check that, and write it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._io import atomic
from ..._mxnet import Array, Block, Context, NDArray, mx
from ..._mxnet.arrays import BFLOAT16
from ..._mxnet.parameters import arrays_of
from ..symbol import has_graph, inference_graph, input_names, outputs_of, weights_of
from .check import Trial, check
from .example import Example, as_arrays
from .fidelity import check_trace
from .free_sizes import inputs_of_another_size, shapes_of
from .graph import Arrays, Graph
from .translation import Translation, refuse_what_has_no_form


def write(
    net: Block, path: str, given: Any, batch_axis: int, dynamic_axes: Any, context: Context
) -> None:
    arrays = as_arrays(given, batch_axis)
    try:
        symbol = inference_graph(net, arrays, context)
        graph = Graph(symbol, partial(_weights_on_host, net))
        refuse_what_has_no_form(graph)
        named = dict(zip(_input_names(net, graph, len(arrays)), arrays))
        inputs = {name: named[name].asnumpy() for name in named if name in symbol.list_inputs()}
        graph.specs(inputs)
    except (TypeError, mx.MXNetError) as error:
        raise ValueError(
            f"The net cannot run on the example, of shapes {[x.shape for x in arrays]}. Pass one "
            f"batch of each of its inputs, in the type that it reads, and no labels. {error}"
        ) from error
    example = Example(graph, inputs, batch_axis, dynamic_axes)

    def arguments(inputs: Arrays) -> list[Array]:
        changed = {name: mx.nd.array(x, mx.cpu(), x.dtype) for name, x in inputs.items()}
        return list({**named, **changed}.values())

    def trace(inputs: Arrays) -> Graph:
        return Graph(inference_graph(net, arguments(inputs), context), lambda names: {})

    try:
        trials = _trials(graph, example, trace)
        translation = Translation(graph, example, [trial.inputs for trial in trials[1:]])
        check(translation, graph, trials)
        if not has_graph(net):
            for trial in filter(lambda trial: graph.fits(trial.inputs), trials):
                run_net = partial(outputs_of, net, arguments(trial.inputs), context)
                check_trace(net, graph, trial.inputs, run_net, context)
    finally:
        trace(inputs)  # a net that notes its input's size is left with the example's
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as staged:
        staged.write_bytes(translation.model.SerializeToString())


def _trials(graph: Graph, example: Example, trace: Callable[[Arrays], Graph]) -> list[Trial]:
    count, remedy = example.batch_size, "Let no shape fix the batch's size."
    trials = [
        Trial(example.inputs, f"a batch of {count}"),
        Trial(example.with_samples(count + 1), f"a batch of {count + 1}", remedy),
    ]
    # A squeeze with no axis drops that of a single sample, and so changes the ranks after it.
    may_lose_axis = any(node["op"] == "squeeze" for node in graph.nodes)
    if may_lose_axis and count > 1 and graph.fits(single := example.with_samples(1)):
        trials.append(Trial(single, "a batch of 1", "Give each squeeze its axis."))
    if any(example.free_axes.values()):
        resized = inputs_of_another_size(graph, example, trace)
        trials.append(Trial(resized, f"inputs of the shapes {shapes_of(resized)}"))
    return trials


def _input_names(net: Block, graph: Graph, count: int) -> Sequence[str]:
    """The name of the input for each array of the example."""
    needed, names = set(graph.variables) - set(graph.weights), input_names(count)
    if not needed <= set(names) and isinstance(net, mx.gluon.SymbolBlock):
        names = [each.name for each in net._cached_graph[0]][:count]
    if not needed <= set(names) or len(names) < count or not needed:
        raise ValueError(
            f"The net has the inputs {sorted(needed)}, but example has {count}. "
            "Pass a list with one batch of each input."
        )
    return names


def _weights_on_host(net: Block, names: list[str]) -> Arrays:
    unset = {name for name, parameter in net.collect_params().items() if not arrays_of(parameter)}
    if lacking := unset.intersection(names):
        raise ValueError(f"The net lacks weights, such as {min(lacking)}. Load or train it first.")
    weights = {name: _on_host(value) for name, value in weights_of(net, names).items()}
    if any(array.dtype == BFLOAT16 for array in weights.values()):
        raise ValueError("The net has weights in bfloat16. Cast it to float32, and export it then.")
    return weights


def _on_host(value: Array | np.ndarray) -> np.ndarray:
    if isinstance(value, NDArray):
        return value.as_nd_ndarray().tostype("default").asnumpy()
    return value
