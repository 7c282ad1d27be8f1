"""The MXNet graph that is to be exported: its nodes and weights, its shapes, and its outputs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..._mxnet import Shape, Symbol, mx
from ..._mxnet.arrays import from_numpy
from ..._mxnet.blocks import VARIABLE, NodeJson, symbol_from_nodes

Arrays = Mapping[str, np.ndarray]
Entry = tuple[int, int]  # a node's number, and the number of one of its outputs

_HEADS_WITH_LABELS = (
    "SoftmaxOutput",
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
)


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Graph:
    """A symbol for inference, which reads no labels, with its weights on the host.

    Attributes:
        traced: The symbol as it was given, with its labels and AMP's casts.
        nodes: The nodes as MXNet's JSON has them, each after those that it reads.
        outputs: The entries that are the net's outputs.
        entries: The outputs of all nodes.
        variables: The names of the inputs and weights that it reads.
        weights: What `read_weights` gave for those names.
    """

    def __init__(self, symbol: Symbol, read_weights: Callable[[list[str]], Arrays]) -> None:
        self.traced = symbol
        described = json.loads(symbol.tojson())  # without AMP's casts, as `export` writes it
        nodes = [_without_label(node) for node in described["nodes"]]
        self._symbol = symbol_from_nodes(nodes, described["heads"])
        self._internals = self._symbol.get_internals()
        described = json.loads(self._symbol.tojson())
        self.nodes: list[NodeJson] = described["nodes"]
        self.outputs = entries_in(described["heads"])
        self.entries = entries_in(json.loads(self._internals.tojson())["heads"])
        self._entries_by_node = {n: list(x) for n, x in groupby(self.entries, lambda x: x[0])}
        self.variables: list[str] = self._symbol.list_inputs()
        self.weights = read_weights(self.variables)

    def output_names(self) -> list[str]:
        """The names that MXNet's own exporter gives to the outputs."""
        names = []
        for name in self._symbol.list_outputs():
            name = re.sub("_statecell_output$", "2", re.sub("_state_output$", "1", name))
            names.append(re.sub("_output([0-9]?)$", r"\1", name))
        return names

    def specs(self, inputs: Arrays) -> dict[Entry, ArraySpec]:
        """The shape and type of every entry. It raises `MXNetError` if the inputs do not fit."""
        arrays = {**self.weights, **inputs}
        known = {name: arrays[name] for name in self.variables if name in arrays}
        shapes = self._internals.infer_shape_partial(**{k: x.shape for k, x in known.items()})[1]
        types = self._internals.infer_type_partial(**{k: x.dtype for k, x in known.items()})[1]
        specs = {
            entry: ArraySpec(tuple(shape), np.dtype(dtype or np.float32))
            for entry, shape, dtype in zip(self.entries, shapes, types)
        }
        self._check_reshapes(specs)
        return specs

    def _check_reshapes(self, specs: Mapping[Entry, ArraySpec]) -> None:
        """MXNet lets a reshape change the number of values, and then writes outside the array."""
        for number, node in enumerate(self.nodes):
            if node["op"] == "Reshape":
                before, after = specs[entries_in(node["inputs"])[0]].shape, specs[number, 0].shape
                if math.prod(before) != math.prod(after):
                    message = f"Error in operator {node['name']}: {before} cannot become {after}"
                    raise mx.MXNetError(message)

    def outputs_of(self, number: int) -> list[Entry]:
        return self._entries_by_node[number]

    def run(
        self,
        inputs: Arrays,
        wanted: Sequence[Entry],
        given: Mapping[Entry, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """MXNet's values of the wanted entries, on the CPU. `given` stands in for other entries."""
        arrays, nodes, moved = {**self.weights, **inputs}, list(self.nodes), {}
        for entry, array in (given or {}).items():
            moved[entry] = [len(nodes), 0, 0]
            arrays[f"given#{len(nodes)}"] = array
            nodes.append({"op": VARIABLE, "name": f"given#{len(nodes)}", "inputs": []})
        nodes = [
            {**node, "inputs": [moved.get((x[0], x[1]), x) for x in node["inputs"]]}
            for node in nodes
        ]
        try:
            return _run(symbol_from_nodes(nodes, wanted), arrays)
        except mx.MXNetError:
            if not any(array.dtype == np.float16 for array in arrays.values()):
                raise
            return _run_in_float32(nodes, wanted, arrays)

    def fits(self, inputs: Arrays) -> bool:
        try:
            self.specs(inputs)
        except mx.MXNetError:
            return False
        return True


def entries_in(listed: Sequence[Sequence[int]]) -> list[Entry]:
    return [(each[0], each[1]) for each in listed]


def describe(node: NodeJson) -> str:
    return f"{node['name']}, whose operator is {node['op']}"


def _without_label(node: NodeJson) -> NodeJson:
    """A head's output does not depend on its label, so let it read its own input instead."""
    if node["op"] in _HEADS_WITH_LABELS:
        return {**node, "inputs": node["inputs"][:1] * 2}
    if node["op"] == "SVMOutput":  # it takes no label of that shape, and changes nothing
        return {"op": "_copy", "name": node["name"], "inputs": node["inputs"][:1]}
    return node


def _run_in_float32(
    nodes: list[NodeJson], wanted: Sequence[Entry], arrays: Arrays
) -> list[np.ndarray]:
    """Stand in for a run in float16, for which the CPU lacks many operators."""
    symbol = symbol_from_nodes(nodes, wanted)
    types = symbol.infer_type(**{name: arrays[name].dtype for name in symbol.list_inputs()})[1]
    nodes = [{**node, "attrs": _widened(node.get("attrs", {}))} for node in nodes]
    arrays = {k: x.astype(np.float32) if x.dtype == np.float16 else x for k, x in arrays.items()}
    return [
        x.astype(dtype) for x, dtype in zip(_run(symbol_from_nodes(nodes, wanted), arrays), types)
    ]


def _widened(settings: Mapping[str, str]) -> dict[str, str]:
    return {
        name: "float32" if text == "float16" else text
        for name, text in settings.items()
        if name != "__dtype__"
    }


def _run(symbol: Symbol, arrays: Arrays) -> list[np.ndarray]:
    with mx.autograd.pause(), mx.cpu():
        inputs = [
            from_numpy(np.ascontiguousarray(arrays[x]), mx.cpu()) for x in symbol.list_inputs()
        ]
        outputs = mx.nd.CachedOp(symbol)(*inputs)
        return [each.asnumpy() for each in (outputs if isinstance(outputs, list) else [outputs])]
