"""Walks MXNet's graph, and has a converter write the ONNX form of each node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx.numpy_helper

from ..._mxnet.blocks import VARIABLE, NodeJson
from .converters import CONVERTERS
from .example import Example
from .graph import Arrays, ArraySpec, Entry, Graph, describe, entries_in
from .node import Node, Tensor
from .registry import OPSET, Registry

_IR_VERSION = 7  # the version of ONNX's format that goes with the opset
_MOST_BYTES = 2**31 - 2**24  # a file of ONNX's is one message of protobuf's, which holds 2 GiB


def refuse_what_has_no_form(graph: Graph) -> None:
    known = {VARIABLE, *CONVERTERS, *Registry().converters}
    if unknown := {node["op"] for node in graph.nodes} - known:
        raise ValueError(
            f"There is no ONNX form of the operator {', '.join(sorted(unknown))}. "
            "Build that part of the net from other operators, or use export."
        )
    size = sum(array.nbytes for array in graph.weights.values())
    if size > _MOST_BYTES:
        raise ValueError(
            f"The weights take {size / 2**30:.1f} GiB, and an ONNX file holds under 2 GiB. "
            "Export the net in parts, or use export."
        )


class Translation:
    """The ONNX form of a graph.

    Attributes:
        model: The model to write.
    """

    def __init__(self, graph: Graph, example: Example, others: Sequence[Arrays]) -> None:
        """`others` are inputs of other sizes than the example's, to show which sizes vary."""
        self._source, self._example, self._registry = graph, example, Registry()
        self._all_specs = [graph.specs(x) for x in (example.inputs, *filter(graph.fits, others))]
        read = (entry for node in graph.nodes for entry in entries_in(node["inputs"]))
        self._read = {*graph.outputs, *read}
        self._tensors: dict[Entry, Tensor] = {}
        self._from_inputs: set[Entry] = set()  # those that depend on the inputs
        self.model = onnx.helper.make_model(
            onnx.helper.make_graph([], "net", [], []),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="estimator",
        )
        self._add_variables()
        # The variables come first, so that any node can read an input's size.
        numbers = sorted(range(len(graph.nodes)), key=lambda x: graph.nodes[x]["op"] != VARIABLE)
        with self._registry.ready(graph, self._tensors):
            for number in numbers:
                self._add_node(number)
        self._add_outputs()
        self._drop_unread_constants()

    @property
    def entries(self) -> list[Entry]:
        """Those of MXNet's graph that have a value in the model."""
        return list(self._tensors)

    def putting_out(self, entries: Sequence[Entry]) -> onnx.ModelProto:
        """The model with these entries for its outputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.output[:]
        for number, entry in enumerate(entries):
            _add_output(model.graph, self._tensors[entry], f"entry#{number}")
        return model

    def node_named_in(self, message: str) -> NodeJson | None:
        """The node of MXNet's of which a message of ONNX Runtime's speaks, if any."""
        nodes = reversed(list(enumerate(self._source.nodes)))
        return next((node for number, node in nodes if _stem(number, node) in message), None)

    def _add_variables(self) -> None:
        graph = self.model.graph
        for name, array in self._example.inputs.items():
            graph.input.append(_declared(name, array.dtype, self._example.dimensions(name)))
        for name, array in self._source.weights.items():
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    def _add_node(self, number: int) -> None:
        node, entries = self._source.nodes[number], self._source.outputs_of(number)
        outputs = [self._all_specs[0][entry] for entry in entries]
        tensors = dict(zip(entries, map(Tensor, self._converted(number, node, outputs), outputs)))
        self._tensors.update(tensors)
        is_input = node["op"] == VARIABLE and node["name"] in self._example.inputs
        if is_input or any(entry in self._from_inputs for entry in entries_in(node["inputs"])):
            self._from_inputs.update(tensors)

    def _add_outputs(self) -> None:
        taken = {*self._example.inputs, *self._source.weights}
        for entry, name in zip(self._source.outputs, _unique(self._source.output_names(), taken)):
            _add_output(self.model.graph, self._tensors[entry], name)

    def _drop_unread_constants(self) -> None:
        """ONNX Runtime warns of each, such as a gamma that BatchNorm takes for 1."""
        graph = self.model.graph
        read = {name for node in graph.node for name in node.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]

    def _converted(self, number: int, described: NodeJson, outputs: list[ArraySpec]) -> list[str]:
        """Write the node's ONNX form, and return the names of its outputs."""
        if described["op"] == VARIABLE:
            return [described["name"]]
        graph, stem = self.model.graph, _stem(number, described)
        try:
            node = Node(described, stem, outputs, graph, partial(self._output_size, number))
            if node.operator in CONVERTERS and node.operator not in self._registry.users:
                inputs = [self._tensors[entry] for entry in entries_in(described["inputs"])]
                made = CONVERTERS[node.operator](node, *inputs)
                names = [made] if isinstance(made, str) else list(made)
            else:
                names = self._registry.convert(number, stem, graph)
            if any((number, index) in self._read for index in range(len(names), len(outputs))):
                raise NotImplementedError("only its first output has an ONNX form")
        except Exception as error:  # MXNet's converters, and users', may raise anything
            raise ValueError(
                f"There is no ONNX form of {describe(described)}, with these settings: "
                f"{str(error).rstrip('.')}. Build that part of the net otherwise, or use export."
            ) from error
        return [
            self._as_vector(node, *pair) for pair in zip(names, self._source.outputs_of(number))
        ]

    def _as_vector(self, node: Node, name: str, entry: Entry) -> str:
        """Where ONNX gives a scalar, MXNet gives a vector of one."""
        shapes = [specs[entry].shape for specs in self._all_specs]
        may_be_scalar = (1,) in shapes and all(len(shape) == 1 for shape in shapes)
        return node.Reshape(name, [-1]) if may_be_scalar else name

    def _output_size(self, number: int, node: Node, axis: int) -> str:
        """Read the size from the latest value that has it in every trial, as an RNN's input."""
        wanted = [specs[number, 0].shape[axis] for specs in self._all_specs]
        for entry in sorted(self._from_inputs, key=lambda x: (x[0] > number, -x[0])):
            for place, sizes in enumerate(zip(*(specs[entry].shape for specs in self._all_specs))):
                if list(sizes) == wanted:
                    return node.size(self._tensors[entry], place)
        return node.constant(wanted[:1])


def _stem(number: int, node: NodeJson) -> str:
    """The start of the names of a node's values. MXNet's own names need not be unique."""
    return f"{node['name']}#{number}:"


def _unique(names: Sequence[str], taken: set[str]) -> Iterator[str]:
    for number, name in enumerate(names):
        while name in taken:
            name = f"{name}_{number}"
        taken.add(name)
        yield name


def _add_output(graph: onnx.GraphProto, tensor: Tensor, name: str) -> None:
    graph.node.append(onnx.helper.make_node("Identity", [tensor], [name], f"{name}#output"))
    graph.output.append(_declared(name, tensor.dtype, [None] * tensor.rank))


def _declared(name: str, dtype: np.dtype, dimensions: Sequence[Any]) -> onnx.ValueInfoProto:
    flag = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(name, flag, dimensions)
