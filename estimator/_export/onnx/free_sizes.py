"""Finds inputs of another size for the free axes, and refuses a net that has the size baked in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from itertools import zip_longest

from ..._mxnet import Shape, mx
from ..._mxnet.blocks import VARIABLE, NodeJson
from .example import RESIZINGS, Example
from .graph import Arrays, Entry, Graph, describe


def inputs_of_another_size(
    graph: Graph, example: Example, trace: Callable[[Arrays], Graph]
) -> Arrays:
    """The example at the first other size that the net takes.

    `trace` gives the net's graph after it has run on some inputs.
    """
    reasons = []
    for inputs in filter(None, map(example.resized, RESIZINGS)):
        try:
            reason = _mixed_samples(graph, example, inputs) or _changed_node(graph, trace(inputs))
        except Exception as error:  # the net's own code may refuse a size in any way
            reason = _failed_node(graph, error)
        if reason is None:
            return inputs
        reasons.append(f"With the shapes {shapes_of(inputs)}, {reason}.")
    raise ValueError(
        f"The net has the example's size baked in, so nothing was written. {reasons[0]} Take that "
        "axis out of dynamic_axes, or let the layer take any size, as with global pooling, "
        "slice_like, or 0 and -1 in a reshape."
    )


def shapes_of(inputs: Arrays) -> list[Shape]:
    return [array.shape for array in inputs.values()]


def _mixed_samples(graph: Graph, example: Example, inputs: Arrays) -> str | None:
    """Catch a reshape to (-1, 400), which turns an input of twice the size into more samples."""
    resized, usual, larger = (
        {entry: spec.shape for entry, spec in graph.specs(each).items()}
        for each in (inputs, example.inputs, example.with_samples(example.batch_size + 1))
    )

    def loses_samples(entry: Entry) -> bool:
        sizes = zip(usual[entry], larger[entry], resized[entry])
        return any(x == example.batch_size == y - 1 and z != x for x, y, z in sizes)

    # With a length of 1, an axis of all steps of all samples looks like an axis of samples.
    if 1 in _free_sizes(example) or not any(map(loses_samples, graph.outputs)):
        return None
    node = graph.nodes[next(filter(loses_samples, graph.entries))[0]]
    return f"the number of samples changes at {describe(node)}"


def _free_sizes(example: Example) -> list[int]:
    return [example.inputs[name].shape[x] for name, axes in example.free_axes.items() for x in axes]


def _changed_node(graph: Graph, other: Graph) -> str | None:
    """Catch a block that notes its input's shape when it runs, and writes it into its graph."""
    for node, twin in zip_longest(graph.nodes, other.nodes):
        if not (node and twin and _definition(node) == _definition(twin)):
            return f"the net's graph changes at {describe(node or twin)}"
    return None


def _definition(node: NodeJson) -> tuple[str, Mapping[str, str]]:
    return node["op"], {} if node["op"] == VARIABLE else node.get("attrs", {})


def _failed_node(graph: Graph, error: Exception) -> str:
    said = str(error).strip().rstrip(".")
    named = re.search(r"Error in operator (\S+): (.*)", said)
    if not (named and isinstance(error, mx.MXNetError)):
        return f"it fails: {said}"
    nodes = [describe(node) for node in graph.nodes if node["name"] == named[1]]
    return f"it fails at {nodes[0] if nodes else named[1]}: {named[2]}"
