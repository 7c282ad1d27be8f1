"""Calls the converters in the registry of MXNet's exporter: its own, and any that a user added."""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx

from ..._mxnet.operator_settings import settings_of
from .graph import Entry, Graph, entries_in
from .node import Tensor

OPSET = 13  # the newest that MXNet's exporter knows


class Registry:
    """The registry as it stands. It is not changed, so `mx.onnx.export_model` works as before.

    Attributes:
        converters: The converter to use, by the name of its operator.
        users: Those that are not MXNet's own.
    """

    def __init__(self) -> None:
        by_opset = importlib.import_module("mxnet.onnx.mx2onnx._export_onnx").MXNetGraph.registry_
        opsets = sorted(each for each in by_opset if each <= OPSET)
        listed = [pair for opset in opsets for pair in by_opset[opset].items()]
        self.users = {name: x for name, x in listed if not x.__module__.startswith("mxnet.")}
        self.converters = {**dict(listed), **self.users}

    @contextmanager
    def ready(self, source: Graph, tensors: Mapping[Entry, Tensor]) -> Iterator[None]:
        """Let `convert` be called for this graph. `tensors` has what is translated so far."""
        self._source, self._tensors = source, tensors
        # MXNet's converters read `onnx.mapping`, which newer releases of ONNX lack.
        kinds = map(np.dtype, "bool int8 uint8 int32 int64 float16 float32 float64".split())  # noqa: SIM905
        tables: Any = ModuleType("onnx.mapping")
        tables.NP_TYPE_TO_TENSOR_TYPE = {x: onnx.helper.np_dtype_to_tensor_dtype(x) for x in kinds}
        tables.TENSOR_TYPE_TO_NP_TYPE = {y: x for x, y in tables.NP_TYPE_TO_TENSOR_TYPE.items()}
        with patch.dict(vars(onnx), mapping=tables):
            yield

    def convert(self, number: int, stem: str, graph: onnx.GraphProto) -> list[str]:
        """Write a node's ONNX form into the graph, and return the names of its outputs."""
        node = self._source.nodes[number]
        inputs: dict[int, dict[int, SimpleNamespace]] = defaultdict(dict)
        for entry in entries_in(node["inputs"]):
            tensor = self._tensors[entry]
            inputs[entry[0]][entry[1]] = SimpleNamespace(name=str(tensor), dtype=tensor.dtype)
        constants: list[onnx.TensorProto] = []
        made = self.converters[node["op"]](
            {**node, "name": stem, "attrs": _spelled_alike(node["op"], node.get("attrs", {}))},
            is_input=False,
            mx_graph=self._source.nodes,
            weights=self._source.weights,
            proc_nodes=graph.node,
            initializer=constants,
            outputs_lookup=inputs,
            idx=number,
            opset_version=OPSET,
        )
        written = [
            x for x in (made if isinstance(made, list) else made[0]) if hasattr(x, "op_type")
        ]
        for each in written:
            each.name = f"{stem}{each.output[0].removeprefix(stem)}"
        graph.node.extend(written)
        graph.initializer.extend(constants)
        # A converter names its outputs after the node, with a number if there are several.
        endings = [name.removeprefix(stem) for each in written for name in each.output]
        numbers = sorted((x for x in endings if x.isdigit() or not x), key=lambda x: int(x or -1))
        return [stem + each for each in numbers] or [written[-1].output[0]]


def _spelled_alike(operator: str, written: Mapping[str, str]) -> dict[str, str]:
    """Spell each flag as "True" or "False". A graph may have "1" or "true", as old files do."""
    settings = settings_of(operator, written)
    return {
        name: str(settings[name]) if isinstance(settings.get(name), bool) else text
        for name, text in written.items()
    }
