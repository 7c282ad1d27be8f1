"""What a converter works with: one node of MXNet's graph, and the means to write its ONNX form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx.numpy_helper

from ..._mxnet.blocks import NodeJson
from ..._mxnet.operator_settings import settings_of
from .graph import ArraySpec

END = 2**63 - 1  # as the end of a slice, it stands for the end of the axis


class Tensor(str):
    """The name of a value in the ONNX graph, with its shape for the example, and its type.

    A converter may rely on the rank, and on the sizes of weights. Any other size may be free, so it
    must be read in the graph, by `Node.size`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def __new__(cls, name: str, spec: ArraySpec) -> Tensor:
        tensor = super().__new__(cls, name)
        tensor.shape, tensor.dtype = spec
        return tensor

    @property
    def rank(self) -> int:
        return len(self.shape)


class Node:
    """One of MXNet's nodes, for a converter to translate.

    `node["eps"]` is a setting, or its default. `node.Add(x, 1.0)` writes an ONNX node of that
    operator, and returns the name of its output. Among the inputs, a Python int or a list of them
    becomes an int64 constant, and a float becomes a constant of `node.dtype`.

    Attributes:
        operator: The name of MXNet's operator.
        outputs: The shapes and types of its outputs, for the example.
        dtype: The type that it computes in. At first that is the type of its first output.
        output_size: Gives the size of its first output along an axis, as a vector of one. It is
            for operators whose shape MXNet infers from the rest of the graph.
    """

    def __init__(
        self,
        described: NodeJson,
        stem: str,
        outputs: Sequence[ArraySpec],
        graph: onnx.GraphProto,
        output_size: Callable[[Node, int], str],
    ) -> None:
        self.operator: str = described["op"]
        self.outputs = outputs
        self.dtype = outputs[0].dtype
        self.output_size = partial(output_size, self)
        self._settings = settings_of(self.operator, described.get("attrs", {}))
        self._stem, self._graph, self._count = stem, graph, 0

    def __getitem__(self, setting: str) -> Any:
        return self._settings[setting]

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Write an ONNX node that has `count` outputs. An input of "" is left out."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = [self._new_name() for _ in range(count)]
        written = onnx.helper.make_node(operator, names, outputs, outputs[0], **attributes)
        self._graph.node.append(written)
        return outputs

    def constant(self, value: Any) -> str:
        if not isinstance(value, (np.ndarray, np.generic)):
            is_float = np.size(value) and np.asarray(value).dtype.kind == "f"
            with np.errstate(over="ignore"):  # what float16 cannot hold is infinite, as in MXNet
                value = np.array(value).astype(self.dtype if is_float else np.int64)
        tensor = onnx.numpy_helper.from_array(np.asarray(value), self._new_name())
        self._graph.initializer.append(tensor)
        return tensor.name

    def cast(self, value: str, dtype: Any) -> str:
        if isinstance(value, Tensor) and value.dtype == dtype:
            return value
        return self.Cast(value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def widen(self, *values: Tensor) -> list[str]:
        """Compute in float32 where the output is float16. Give the outcome to `result`."""
        if self.dtype == np.float16:
            self.dtype = np.dtype(np.float32)
        return [self.cast(value, self.dtype) for value in values]

    def result(self, value: str) -> str:
        """A value of `dtype`, in the output's type."""
        wanted = self.outputs[0].dtype
        return value if self.dtype == wanted else self.cast(value, wanted)

    def size(self, value: str, axis: int) -> str:
        """The size along an axis when the model runs, as a vector of one."""
        return self.Gather(self.Shape(value), [axis])

    def join(self, *sizes: Any) -> str:
        """A shape made of ints, and of vectors such as `size` gives."""
        return self.Concat(*([x] if isinstance(x, int) else x for x in sizes), axis=0)

    def positions(self, size: str) -> str:
        """0, 1, 2 and so on, up to a size that is a vector of one."""
        return self.Range(0, self.Squeeze(size, [0]), 1)

    def along(self, vector: str, axis: int, rank: int) -> str:
        """A vector, shaped to broadcast along one axis of an array of this rank."""
        return self.Reshape(vector, [-1] + [1] * (rank - 1 - axis % rank))

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._stem}.{self._count}"
