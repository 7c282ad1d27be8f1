"""Walks MXNet's graph, and has a converter write the ONNX form of each node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx

from ..._mxnet import mx
from .converters import CONVERTERS
from .example import Example
from .graph import VARIABLE, ArraySpec, Entry, Graph, NodeJson, describe, entries_in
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

    def __init__(self, graph: Graph, example: Example, specs: Mapping[Entry, ArraySpec]) -> None:
        self._source, self._example, self._specs = graph, example, specs
        self._registry = Registry()
        self._read = {
            *graph.outputs,
            *(x for each in graph.nodes for x in entries_in(each["inputs"])),
        }
        self._tensors: dict[Entry, Tensor] = {}
        self.model = onnx.helper.make_model(
            onnx.helper.make_graph([], "net", [], []),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="estimator",
        )
        self._add_variables()
        with self._registry.ready(graph, self._tensors):
            for number, node in enumerate(graph.nodes):
                outputs = [specs[entry] for entry in graph.outputs_of(number)]
                names = self._converted(number, node, outputs)
                self._tensors.update(zip(graph.outputs_of(number), map(Tensor, names, outputs)))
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
        # Where ONNX gives a scalar, MXNet gives a vector of one.
        return [
            node.Reshape(x, [-1]) if spec.shape == (1,) else x for x, spec in zip(names, outputs)
        ]

    def _output_size(self, number: int, node: Node, axis: int) -> str:
        """Take the size for a multiple of the batch's, if it grows with the batch."""
        size = self._specs[number, 0].shape[axis]
        if self._specs_of_larger_batch[number, 0].shape[axis] == size:
            return node.constant([size])
        name, batch_axis = next(iter(self._example.batch_axes.items()))
        return node.Mul(node.size(name, batch_axis), size // self._example.batch_size)

    @cached_property
    def _specs_of_larger_batch(self) -> Mapping[Entry, ArraySpec]:
        with suppress(mx.MXNetError):  # the check will refuse a net that fixes the batch's size
            return self._source.specs(self._example.with_another_sample())
        return self._specs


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
